# One node, on each host that is to have one. docs/deploy.md has the steps.
name: ctxmem
services:
  node:
    image: ctxmem:0.2.0
    build:
      context: ../../dist
      dockerfile: ../deploy/container/Containerfile
    restart: unless-stopped
    # RoCE needs the host's addresses, and shared memory the engine's network namespace.
    network_mode: host
    # Leave this out on a host without RDMA.
    devices:
      - /dev/infiniband
    ulimits:
      memlock: -1
      nofile: 1048576
      core: 0
    volumes:
      - ${CTXMEM_SETTINGS:-/etc/ctxmem}:/etc/ctxmem:ro
      - ${CTXMEM_FLASH:-/mnt/nvme0/ctxmem}:/mnt/nvme0/ctxmem
      - state:/var/lib/ctxmem
    # The object store's address and keys.
    env_file:
      - path: ${CTXMEM_SETTINGS:-/etc/ctxmem}/environment
        required: false
    environment:
      CREDENTIALS_DIRECTORY: /etc/ctxmem/credentials
    # Above drain_timeout, so that DRAM is written out.
    stop_grace_period: 90s
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
volumes:
  state:
