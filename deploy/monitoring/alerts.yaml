# For a Prometheus whose job for the nodes has a name that starts with ctxmem.
groups:
  - name: ctxmem
    rules:
      - alert: CtxmemNodeDown
        expr: up{job=~"ctxmem.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: "Its blocks miss. See journalctl -u ctxmem there."
      - alert: CtxmemDataPlaneFailing
        expr: ctxmem_data_plane_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Requests do not get through on {{ $labels.instance }}"
          description: "Restart the node, and keep its log."
      - alert: CtxmemVolumeFailing
        expr: ctxmem_flash_volumes_failing + ctxmem_object_volumes_failing > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write to a drive or its bucket"
          description: "ctxmem doctor names the volume and the cause."
      - alert: CtxmemDamagedBlocks
        expr: increase(ctxmem_damaged_blocks_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has read damaged blocks"
          description: "They were not served. Check the drives."
      - alert: CtxmemEtcdUnreachable
        expr: ctxmem_etcd_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd"
          description: "It serves on, but learns of no changes or missed purges."
      - alert: CtxmemPeerUnreachable
        expr: ctxmem_peer_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the node that it demotes to"
          description: "What leaves its DRAM is lost."
      - alert: CtxmemLeftDrained
        expr: ctxmem_draining == 1
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} takes no puts"
          description: "Restart it, or run ctxmem drain --cancel."
      - alert: CtxmemNoHits
        expr: >-
          sum by (job) (rate(ctxmem_lookup_hit_blocks_total[15m]))
          / sum by (job) (rate(ctxmem_lookup_blocks_total[15m])) < 0.01
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Engines ask, and next to nothing is found"
          description: "ctxmem doctor shows how their namespaces differ."
      - alert: CtxmemTooSmall
        expr: >-
          sum by (job) (rate(ctxmem_lookup_missed_blocks_total{reason=~"evicted|refused"}[15m]))
          / sum by (job) (rate(ctxmem_lookup_blocks_total[15m])) > 0.2
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A fifth of the blocks asked for miss for lack of room"
          description: "Add DRAM or flash, or raise a quota; ctxmem plan sizes them."
      - alert: CtxmemIndexTooSmall
        expr: >-
          ctxmem_index_entries / ctxmem_index_max_entries > 0.5
          and ctxmem_index_limits_capacity == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The index of {{ $labels.instance }} fills before its DRAM or flash does"
          description: "Raise max_blocks or the node's memory, or use larger blocks; ctxmem doctor gives the figures."
      - alert: CtxmemLateReads
        expr: >-
          rate(ctxmem_get_late_blocks_total[15m])
          / (rate(ctxmem_get_hit_blocks_total[15m]) + rate(ctxmem_get_late_blocks_total[15m])) > 0.01
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The cold tiers of {{ $labels.instance }} are too slow for the engines"
          description: "Add drives, or raise the connectors' timeout."
      - alert: CtxmemWritesLost
        expr: >-
          rate(ctxmem_unwritten_blocks_total[15m])
          / rate(ctxmem_put_stored_blocks_total[15m]) > 0.1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write out what it is given"
          description: "Its drives are too slow, or over their dwpd budget."
      - alert: CtxmemDriveWear
        expr: ctxmem_flash_dwpd > 3
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "A drive of {{ $labels.instance }} takes over 3 writes a day"
          description: "Set dwpd to the drive's rating."
      - alert: CtxmemCertificateExpiring
        expr: ctxmem_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within two weeks"
          description: "Renew it, and reload the node."
      - alert: CtxmemSavesDropped
        expr: >-
          sum by (job, instance) (rate(ctxmem_connector_blocks_total{call="save", outcome!="ok"}[15m]))
          / sum by (job, instance) (rate(ctxmem_connector_blocks_total{call="save"}[15m])) > 0.1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The engine {{ $labels.instance }} loses a tenth of its saves"
          description: "The label outcome of ctxmem_connector_blocks_total says why."
