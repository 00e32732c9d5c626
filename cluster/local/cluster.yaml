# Ray's real autoscaler, with processes on this machine for nodes. Start it with up.py, not `ray up`.
cluster_name: raysft-local
max_workers: 2
idle_timeout_minutes: 1

provider:
  type: external
  module: local_nodes.LocalNodes
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
  launch_multiple: true

head_node_type: ray.head.default   # The provider knows its head by this name.
available_node_types:
  ray.head.default:
    node_config: {}
    resources: {CPU: 0}
    max_workers: 0
  worker:
    node_config: {}
    # The object store is 100 MiB. This provider refuses a `memory` resource.
    resources: {CPU: 1, object_store_memory: 104857600}
    min_workers: 0
    max_workers: 2

# Ray has no defaults for an external provider.
file_mounts: {}
cluster_synced_files: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
