# Point an ingress at the Service. Any pod takes any request, so it needs no rules for each pod.
# The secret `callbridge` holds callbridge.toml (see call-centre.toml) and .env. records.url must
# name a PostgreSQL: pods find each other there, and a pod's own folder is lost with the pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: callbridge
spec:  # no `replicas`, so that applying this file again does not undo the autoscaler's choice
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels: {app: callbridge}
  template:
    metadata:
      labels: {app: callbridge}
    spec:
      enableServiceLinks: false  # they would set CALLBRIDGE_PORT
      automountServiceAccountToken: false
      # A pod that is stopping leaves the Service. Its peers still reach it at its own address,
      # and pass on the streams and callbacks of its calls.
      terminationGracePeriodSeconds: 340  # the preStop, server.drain_s and 30 s more
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: callbridge}
      containers:
        - name: callbridge
          image: callbridge
          env:
            - name: CALLBRIDGE_NODE
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: CALLBRIDGE_PEER_URL
              value: http://$(POD_IP):8080
            - name: CALLBRIDGE_WORKERS  # "auto" would count every core of the host
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:  # the first start of a release may migrate the records
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # Not /ready: once every pod was full the Service would be empty, and live calls would
          # lose their callbacks, and new callers their overflow number.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            terminationGracePeriodSeconds: 5  # a hung pod cannot drain
          lifecycle:
            preStop:  # the ingress must have heard of the stop before new calls are refused
              sleep: {seconds: 10}
          resources:  # no CPU limit: throttling is audible
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/callbridge, readOnly: true}
            - {name: data, mountPath: /var/lib/callbridge}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, secret: {secretName: callbridge}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: callbridge
spec:
  selector: {app: callbridge}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: callbridge
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: callbridge}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: callbridge
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: callbridge}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:  # low, so that the other pods have room for the callers of one that dies
        name: cpu
        target: {type: Utilization, averageUtilization: 40}
  behavior:
    scaleDown:  # a pod that goes ends the calls that outlast server.drain_s
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
