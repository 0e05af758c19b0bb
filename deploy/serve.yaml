# Batchmill on a Ray cluster of your own: serve deploy deploy/serve.yaml
# docs/deployment.md lists what its nodes need. This replaces the cluster's other Serve applications
# unless you add them here.
proxy_location: HeadOnly
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: batchmill
    import_path: batchmill_router.cluster:application
    route_prefix: /
    runtime_env:
      env_vars: {RAY_worker_niceness: "0"}  # or any other process on a node can starve a replica
    args:
      control_resource: batchmill-control  # a Ray resource of the nodes for the router and the API
      gpus: {gpu: 8}  # the most that it may use
      config:
        http: {host: 0.0.0.0, port: 8000}
        models:
          qwen3:
            source: Qwen/Qwen3-8B
            engine: {max_model_len: 16384}
            replicas: {min: 0}
