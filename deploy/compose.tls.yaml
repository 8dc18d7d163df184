# Serves other machines, with TLS and tokens by role. Add `-f deploy/compose.tls.yaml`.
#
# OFFRAMP_ACCESS_DIR is a folder with `server.crt`, `server.key` and `tokens`, readable by user
# 10001. The folder is mounted, and not its files, so that a replaced `tokens` is seen.
services:
  api:
    environment:
      OFFRAMP_ALLOW_PLAINTEXT: "false"
      OFFRAMP_TLS_CERT: /etc/offramp/server.crt
      OFFRAMP_TLS_KEY: /etc/offramp/server.key
      OFFRAMP_TOKENS_FILE: /etc/offramp/tokens
    volumes: ["${OFFRAMP_ACCESS_DIR:?name the folder with the certificate and the tokens}:/etc/offramp:ro"]
