"""The gRPC API. It keeps no state of its own, never imports torch and never unpickles."""
