"""The way from `submit()` to the server. Nothing here imports torch.

trainer                              uploader process
handoff ── buffers (shared memory) ─▶ intake ─▶ spool (disk) ─▶ sender ─▶ delivery ─▶ server
   ▲──────────── messages ──────────────┴─────────────────────────┘
"""
