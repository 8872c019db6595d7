apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandbox-mcp
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: sandbox-mcp}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandbox-mcp}
    spec:
      serviceAccountName: sandbox-mcp
      enableServiceLinks: false # They would be named SANDBOX_MCP_*, like the program's own variables.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true # as the image's user, or the one that OpenShift assigns
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: sandbox-mcp}
      containers:
        - name: server
          image: sandbox-mcp
          args:
            - serve
            - --http=:8080
            - --metrics=:9090
            - --public-url=$(PUBLIC_URL)
            - --preview-url=$(PREVIEW_URL)
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            - --drain-delay=5s
            - --drain-timeout=50s
          # Variables and not flags, so that commands run with kubectl exec find the same store.
          env:
            - {name: XDG_CONFIG_HOME, value: /etc/xdg}
            - {name: SANDBOX_MCP_STATE_DIR, value: /var/lib/sandbox-mcp/state}
          envFrom:
            - configMapRef: {name: sandbox-mcp-address}
            - secretRef: {name: sandbox-mcp-store}
          ports:
            - {name: https, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/xdg/sandbox-mcp, readOnly: true}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/sandbox-mcp}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: sandbox-mcp-config}}
        - {name: tls, secret: {secretName: sandbox-mcp-tls}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
