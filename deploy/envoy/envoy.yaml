# Envoy in front of your engines, asking `kvatlas picker --fallback-list` where each request goes.
# Responses bypass the picker. While no picker answers, requests are refused. docs/guides/envoy.md is the guide.
static_resources:
  listeners:
    - name: api
      address: {socket_address: {address: 127.0.0.1, port_value: 8080}}
      # The largest request body. Keep it at the picker's --max-body-mib.
      per_connection_buffer_limit_bytes: 16777216
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: api
                stream_idle_timeout: 600s
                normalize_path: true
                early_header_mutation_extensions:
                  # A caller steers nothing, even while no picker answers.
                  - name: steering
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove_on_match: {key_matcher: {prefix: x-envoy-}}
                        - remove_on_match: {key_matcher: {prefix: x-gateway-destination-}}
                        - remove_on_match: {key_matcher: {prefix: x-data-parallel-}}
                        - remove_on_match: {key_matcher: {prefix: x-prefiller-}}
                        - remove_on_match: {key_matcher: {prefix: x-encoder-hosts-}}
                        - remove_on_match: {key_matcher: {prefix: x-kv-cache-source-}}
                        - remove_on_match: {key_matcher: {prefix: x-override-}}
                        - remove_on_match: {key_matcher: {prefix: x-vllm-priority}}
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      routes:
                        # Only these, since an engine's other routes can reset or reload it.
                        - match: {safe_regex: {regex: "/v1/(chat/)?completions"}}
                          route: &engines
                            cluster: engines
                            timeout: 0s
                            # Only if the request cannot have started.
                            retry_policy: {retry_on: "connect-failure,reset-before-request", num_retries: 2}
                        - {match: {safe_regex: {regex: "/v1/(messages(/count_tokens)?|embeddings)"}}, route: *engines}
                        - {match: {safe_regex: {regex: '/v1/(responses(/\w+(/cancel)?)?|models(/.+)?)'}}, route: *engines}
                        - {match: {safe_regex: {regex: "(/v[12])?/(rerank|score|classify|pooling)"}}, route: *engines}
                        - {match: {safe_regex: {regex: "/(de)?tokenize|(/inference/v1)?/generate"}}, route: *engines}
                http_filters:
                  # Copies a response to the picker, which hangs up at a stream's first token.
                  - name: observer
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: &picker
                        envoy_grpc: {cluster_name: pickers}
                        initial_metadata:
                          # Says that there is an observer, and leads both filters to one picker.
                          - {key: x-kvatlas-observed, value: "%STREAM_ID%"}
                          # With "true", the engines take requests in turn while no picker answers.
                          # A picker with API keys refuses that, since nobody would check them.
                          - {key: x-kvatlas-fail-open, value: &fail_open "false"}
                      observability_mode: true
                      failure_mode_allow: true
                      processing_mode:
                        request_header_mode: SKIP
                        response_header_mode: SKIP
                        response_body_mode: STREAMED
                      metadata_options:
                        forwarding_namespaces: {untyped: [kvatlas]}
                  - name: picker
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: *picker
                      failure_mode_allow: *fail_open
                      # Above the picker's --max-wait-s.
                      message_timeout: 75s
                      processing_mode:
                        # In duplex mode Envoy keeps no copy of the body, and so cannot fail open.
                        request_body_mode: BUFFERED
                        response_body_mode: NONE
                        # Keeps the picker's stream, and so the booking, until the response ends.
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces: {untyped: [envoy.lb, envoy.lb.subset_hint]}
                        receiving_namespaces: {untyped: [envoy.lb, kvatlas]}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: engines
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 3s
      load_assignment:
        cluster_name: engines
        endpoints:
          # Every engine, at the address that its agent advertises. A name may stand for several.
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8000}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8001}}}
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.override_host
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
                override_host_sources:
                  - metadata: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint}]}
                selected_host_key: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint-served}]}
                fallback_policy:
                  policies:
                    - typed_extension_config:
                        name: envoy.load_balancing_policies.round_robin
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.round_robin.v3.RoundRobin
      circuit_breakers: &roomy
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          # vLLM closes an idle connection after 5 s.
          common_http_protocol_options: {idle_timeout: 4s}

    - name: pickers
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      load_assignment:
        cluster_name: pickers
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
      lb_policy: MAGLEV
      common_lb_config: {healthy_panic_threshold: {value: 0}}
      health_checks:
        - grpc_health_check: {service_name: envoy.service.ext_proc.v3.ExternalProcessor}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 5s
          healthy_threshold: 1
          unhealthy_threshold: 2
      circuit_breakers: *roomy
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # Lets the requests go on that wait for a frozen picker.
              connection_keepalive: {interval: 5s, timeout: 10s}
          hash_policy: [{header: {header_name: x-kvatlas-observed}}]
