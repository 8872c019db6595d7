apiVersion: v1
kind: Service
metadata:
  name: sandbox-mcp
spec:
  selector: {app.kubernetes.io/name: sandbox-mcp}
  ports:
    - {name: https, port: 443, targetPort: https}
