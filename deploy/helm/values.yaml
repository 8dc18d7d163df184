# docs/reference/kubernetes.md has the steps.

# Built from deploy/Dockerfile. A pool may have another.
image: ""
imagePullSecrets: []

# An existing Secret, whose keys become variables: OFFRAMP_DATABASE_URL, and unless the credentials
# come from a role, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
backendSecret: ""

storage:
  url: ""  # s3://BUCKET/PREFIX
  endpoint: ""  # The default is Amazon's.
  credentials: keys  # Or role.

serviceAccount:
  # The default is to create one. This names another that exists.
  existing: ""
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

# Variables for every process. docs/reference/configuration.md lists them.
env: {}

api:
  replicas: 2
  # An existing Secret with the key `tokens`, and for webhooks, `webhook-secret` and `webhooks`.
  tokensSecret: ""
  # An existing Secret of the type kubernetes.io/tls. Without it, set allowPlaintext.
  tlsSecret: ""
  allowPlaintext: false
  web: true
  service:
    type: ClusterIP
    annotations: {}
  env: {}
  scratch: 10Gi
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# What each pool has, unless it says otherwise.
workers:
  image: ""
  replicas: 1
  # Jobs at once in each pod.
  slots: 1
  drainSeconds: 600
  env: {}
  # The jobs' limits on disk follow from this, and those on memory and threads from `resources`.
  scratch: 100Gi
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  # It needs KEDA in the cluster.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Queued and running jobs for each slot.
    jobsPerSlot: 2

# One entry for each image. Set `default` to null to do without that one.
pools:
  default: {}
  # gguf: {image: ...}  # Built with `--build-arg GGUF=yes`.
