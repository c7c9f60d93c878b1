# Two nodes, callbridge-0 and callbridge-1. Have the ingress send /*/stream/callbridge-0/ and
# /*/event/callbridge-0/ to callbridge-0.callbridge-nodes (and so on), and the rest to callbridge.
# The secret `callbridge` holds callbridge.toml (see call-centre.toml) and .env. Set a PostgreSQL
# URL for the records in it: a pod's own folder is lost with the pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: callbridge
spec:
  replicas: 2
  serviceName: callbridge-nodes
  selector:
    matchLabels: {app: callbridge}
  template:
    metadata:
      labels: {app: callbridge}
    spec:
      enableServiceLinks: false  # they would set CALLBRIDGE_PORT
      terminationGracePeriodSeconds: 340  # the preStop, server.drain_s and 30 s more
      containers:
        - name: callbridge
          image: callbridge
          env:
            - name: CALLBRIDGE_NODE
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /health, port: http}
            initialDelaySeconds: 10
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 1
          lifecycle:
            preStop:  # the ingress must have heard of the stop before new calls are refused
              exec: {command: [sleep, "5"]}
          resources:  # no CPU limit: throttling is audible
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/callbridge, readOnly: true}
      volumes:
        - name: config
          secret: {secretName: callbridge}
---
apiVersion: v1
kind: Service
metadata:
  name: callbridge
spec:
  selector: {app: callbridge}
  ports:
    - {name: http, port: 8080}
---
apiVersion: v1
kind: Service
metadata:
  name: callbridge-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a full or draining node still takes its own streams
  selector: {app: callbridge}
  ports:
    - {name: http, port: 8080}
