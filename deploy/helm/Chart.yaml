apiVersion: v2
name: offramp
description: Offramp's API replicas and pools of workers, on an outside PostgreSQL and S3
version: 0.2.0
kubeVersion: ">=1.27.0-0"
