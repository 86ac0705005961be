# docs/guides/kubernetes.md is the manual. values.schema.json refuses any key that is not described here.

fullnameOverride: ""
clusterDomain: cluster.local

# `make images` builds the images. An empty tag is the chart's appVersion.
image:
  # Required: where the project's images were pushed, such as registry.example.com/team. It prefixes each of their
  # repositories that names no host, and not those of Redis, Prometheus and Grafana.
  registry: ""
  repository: radioscape
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For every entry of `services`, which may override any part.
defaults:
  enabled: true
  replicas: 1
  # Parts of `image` to replace.
  image: {}
  # The gRPC services that the Gateway sends here.
  apis: []
  # Of the gRPC port. Empty is https, or kubernetes.io/h2c without TLS. Istio needs tls, or grpc without TLS.
  appProtocol: ""
  # A port for browsers, which gets a Service of its own. 0 is none.
  webPort: 0
  # RADIOSCAPE_* variables with no prefix, such as LOG_LEVEL: debug. See docs/reference/settings.md.
  settings: {}
  extraEnv: []
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}
  autoscaling:
    # none, cpu, or keda, which needs KEDA and `keda.prometheusUrl`.
    mode: none
    # null is `replicas`, but at least 1.
    minReplicas: null
    # null is 3, or `replicas` if that is higher.
    maxReplicas: null
    # Of the CPU request.
    cpuPercent: 80
    # For keda: the unread messages in these queues that call for one replica.
    queues: []
    backlogMessages: 20
    scaleDownAfterSeconds: 300
  podAnnotations: {}
  # For a cluster whose default container runtime exposes no GPU, such as nvidia on k3s.
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each is a Deployment that runs `radioscape serve NAME`, and a headless Service. The console is only a client of the others.
services:
  ingest:
    apis: [IngestService, PlanService, PlatformService]
  classifier:
    apis: [ClassifierService]
    resources:
      requests: {cpu: 250m}
    autoscaling:
      mode: cpu
      queues: [images-live, images-recorded]
  # More classifiers, with a GPU each. They share the queues with `classifier`, but not its values. See docs/guides/gpu.md.
  classifier-gpu:
    enabled: false
    image: {repository: radioscape-cuda}
    settings: {DEVICE: cuda}
    resources:
      requests: {cpu: 2, memory: 4Gi}
      limits: {memory: 8Gi, nvidia.com/gpu: 1}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    autoscaling:
      queues: [images-live, images-recorded]
  mapper:
    apis: [MapperService]
    # For the GAN methods: image: {repository: radioscape-learn}
    resources:
      limits: {memory: 4Gi}
    autoscaling:
      queues: [scans]
  tracker:
    apis: [TrackerService]
    resources:
      limits: {memory: 2Gi}
  scheduler:
    apis: [SchedulerService]
  console:
    # Reached by port-forward. Behind a proxy that ends TLS, name it: settings: {CONSOLE_HOSTS: radio.example.com}
    webPort: 7651
    resources:
      limits: {memory: 2Gi}  # reading a wide survey at the limit of cells takes 1.2 GB

auth:
  # A Secret with admin-token, and optionally write-token and read-token. By default all three are made.
  existingSecret: ""

tls:
  enabled: true
  # A Secret with tls.crt, tls.key and ca.crt. By default the chart makes an authority and a certificate.
  existingSecret: ""
  # More names for the certificate that the chart makes. {service} stands for each service's name.
  extraHosts: []

redis:
  # A Secret with `password`. By default one is made, unless Redis is external.
  existingSecret: ""
  tls:
    enabled: true
    # A Secret with ca.crt, and for the chart's own Redis tls.crt and tls.key.
    existingSecret: ""
  # redis://HOST:PORT or rediss://HOST:PORT, in place of the chart's own Redis.
  externalUrl: ""
  image:
    repository: redis
    tag: 8.2-alpine
  # "no" keeps a slow disk from stalling live streams, but a power cut then loses the last half minute.
  appendfsync: always
  # Rewriting the log can double it, so keep the memory limit above twice this.
  maxmemory: 2gb
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 5Gi}
  persistence:
    enabled: true
    size: 10Gi
    storageClass: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Runs the classifier's network in TorchServe, in each classifier's pod. See docs/guides/torchserve.md.
torchserve:
  enabled: false
  image:
    repository: radioscape-torchserve
  resources:
    requests: {cpu: 250m, memory: 768Mi}
    limits: {memory: 2Gi}

keda:
  # A Prometheus that scrapes the services.
  prometheusUrl: ""
  # For one that needs a login: your TriggerAuthentication, such as {name: prometheus}, with an optional `kind`,
  # and its modes, from bearer, basic, tls and custom.
  authenticationRef: {}
  authModes: []

disruptionBudgets:
  enabled: true

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the services. Empty is anyone, since each call needs a token.
  clients: []
  # Peers that may read /metrics, which needs none. Empty is any pod in the cluster.
  scrapers: []

# One address for callers outside the cluster. It needs Gateway API 1.4 and a Gateway.
gateway:
  enabled: false
  parentRefs: []
  hostnames: []

# Or a load balancer for each service. {service} in an annotation stands for its name.
loadBalancer:
  enabled: false
  annotations: {}
  sourceRanges: []

# See docs/guides/monitoring.md.
monitoring:
  # prometheus.io/* on the services' pods.
  annotations: true
  # Between scrapes. The alerts need a minute or less.
  interval: 15s
  # A ServiceMonitor and a PrometheusRule, with the labels that your Prometheus selects.
  operator:
    enabled: false
    labels: {}
  # ConfigMaps for Grafana's sidecar.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
  # A small Prometheus and Grafana, for a cluster with none.
  stack:
    enabled: false
    prometheus:
      image:
        repository: prom/prometheus
        tag: v3.5.0
      # HOST:PORT of each.
      alertmanagers: []
      retention: 7d
      retentionSize: 1GB
      # A PersistentVolumeClaim. With none, history is lost with the pod.
      existingClaim: ""
      resources:
        requests: {cpu: 50m, memory: 128Mi}
        limits: {memory: 512Mi}
      nodeSelector: {}
      tolerations: []
      affinity: {}
    grafana:
      image:
        repository: grafana/grafana
        tag: 12.1.1
      # A Secret with admin-password. By default one is made.
      existingSecret: ""
      resources:
        requests: {cpu: 50m, memory: 128Mi}
        limits: {memory: 512Mi}
      nodeSelector: {}
      tolerations: []
      affinity: {}
