# docs/kubernetes.md explains how to install this chart.

redis:
  # A Secret whose key `url` holds Redis's URL. Or, for a URL with no password, set `url`.
  existingSecret: ""
  url: ""

imagePullSecrets: []

worker:
  # Built from ops/docker/Dockerfile, with --target gpu.
  image: ""
  # Served name: Hugging Face id, with an optional @REVISION, or folder.
  models: {}
  # Patterns for what `encoderq models add` may load.
  allowModels: []
  # Further flags of `encoderq worker`, such as [--precision, fp8].
  args: []
  # Such as HF_TOKEN, in the form of a container's `env`.
  env: []
  # It is not used while `keda.enabled` is true.
  replicas: 1
  # For the work in hand, when a pod is stopped. The rest is requeued.
  drainSeconds: 30
  # For downloading the models and building their engines.
  startupSeconds: 1200
  # The volume for both. With a persistentVolumeClaim, later pods start sooner.
  cache:
    emptyDir: {}
  resources:
    requests: {cpu: 4, memory: 8Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

gateway:
  enabled: true
  # Built with --target gateway. The metrics run in this image too.
  image: ""
  # A Secret whose key `keys` has a line TENANT KEY for each key. Or set `allowAnonymous`.
  apiKeysSecret: ""
  allowAnonymous: false
  args: []
  replicas: 2
  drainSeconds: 30
  resources:
    requests: {cpu: 1, memory: 256Mi}

metrics:
  resources:
    requests: {cpu: 50m, memory: 128Mi}

keda:
  # It needs KEDA 2.14 or later in the cluster.
  enabled: false
  minReplicas: 0
  maxReplicas: 4
  # A worker is added for every so many requests that wait for one model, or are held.
  backlogPerWorker: 5000
  # How long the queues must be empty before the last worker is stopped.
  cooldownSeconds: 600
  # Served names to scale by, besides `worker.models`: those of `encoderq models add`.
  moreModels: []
