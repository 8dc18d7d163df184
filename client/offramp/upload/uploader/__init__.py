"""The process beside a trainer that spools its snapshots and sends them."""
