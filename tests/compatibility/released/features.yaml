# What tenants, aliases, loading, gRPC and the OpenAI routes have made public.
# The routes are as in http.yaml. They are sent in this order, with an admin's key.
http:
  - {route: GET /, open: true, headers: {content-type: ~text/html, content-security-policy: <text>}}
  - route: GET /status
    body: {state: <text>, summary: <text>, ready: true, problems: <present>, total: {},
           models: [{name: puppet}], aliases: [{name: rolled}], tenants: [{name: ops}],
           events: <present>, complete: true}
  - route: POST /infer
    send: {json: {model: rolled, inputs: {X: [1]}}, headers: {X-Routing-Key: caller-1}}
    body: {model: puppet, version: "1", outputs: {Y: [1]}}
  - route: GET /health/deep?model=puppet
    open: true
    body: {replicas: {REPLICA: {models: {puppet: {cause: probe_passes, ejected: false, versions: {"1": {}}}}}}}
  - route: POST /v2/repository/models/cold/load
    body: {name: cold, replicas: [{replica: REPLICA, model: cold, result: loaded}]}
  - route: POST /v2/repository/models/cold/load
    send: {json: {parameters: {config: "{}"}}}
    status: 403
    body: {code: forbidden}
  - route: POST /v2/repository/models/cold/unload
    send: {json: {parameters: {unload_dependents: false}}}
    body: {name: cold, replicas: [{replica: REPLICA, model: cold, result: ~unload}]}
  - {route: GET /v1/models, body: {object: list, data: [&model {id: embed, object: model}]}}
  - {route: GET /v1/models/embed, body: *model}
  - route: POST /v1/embeddings
    send: {json: {model: embed, input: [aab], encoding_format: float, dimensions: 1, user: u}}
    body: {object: list, model: embed, version: "1", data: [{object: embedding, index: 0, embedding: [1]}]}
  - route: [POST /v1/rerank, POST /v2/rerank]
    send: {json: {model: pairs, query: a, documents: [b, {text: a}], top_n: 1, return_documents: true}}
    body: {results: [{index: 1, relevance_score: 0.5, document: {text: a}}]}
  - route: POST /v1/completions
    send: {json: {model: vllm, prompt: x, max_tokens: 2, temperature: 0, seed: 1, stop: [z]}}
    body: {object: text_completion, model: vllm, choices: [{text: a b, finish_reason: length}],
           usage: {prompt_tokens: 1, completion_tokens: 2, total_tokens: 3}}
  - route: POST /v1/chat/completions
    send: {json: {model: vllm, messages: [{role: user, content: x}]}}
    body: {object: chat.completion, choices: [{message: {role: assistant, content: a b c}, finish_reason: stop}]}
  - route: POST /v1/chat/completions
    send: {json: {model: vllm, messages: [{role: user, content: x}], stream: true}}
    line: "data: [DONE]"
  - route: POST /v1/chat/completions
    about: a format, and options for the template and the engine
    send:
      json: {model: vllm, messages: [{role: user, content: x}], response_format: {type: json_object},
             chat_template_kwargs: {end: "!"}, ignore_eos: true}
    body: {object: chat.completion}
  - route: POST /v1/chat/completions
    about: a tool call
    send:
      json:
        model: vllm
        messages: [{role: user, content: '<<{"say": ["\u003ctool_call>{\"name\": \"f\"}"]}>>'}]
        tools: [{type: function, function: {name: f}}]
        tool_choice: auto
        parallel_tool_calls: false
    body:
      choices:
        - finish_reason: tool_calls
          message: {tool_calls: [{id: <text>, type: function, function: {name: f, arguments: "{}"}}]}
  - route: POST /v1/completions
    about: a deadline
    send: {json: {model: vllm, prompt: '<<{"pause": 1}>>'}, headers: {X-Timeout-Ms: "200"}}
    status: 504
    headers: {x-should-retry: "false"}
  - route: POST /infer
    about: a replay
    send: {json: {model: puppet, inputs: {X: [1]}}, headers: {X-Replay: "true", X-Priority: low}}
  - route: POST /v1/completions
    send: {json: {model: vllm, prompt: x, n: 2}}
    status: 400
    body: {error: {message: <text>, type: invalid_request_error, param: n, code: invalid_request}}
  - route: GET /status
    body:
      rollouts:
        - {name: next, state: shadowing, weight: 0, reason: <text>, cause: null, why_not_shadowed: null,
           from: &side {model: <text>, requests: 0, errors: 0, p50_ms: null, p95_ms: null}, to: *side,
           compared: 0, disagreed: 0, agreement: null, dropped: 0, disagreeing_requests: []}

over its rate: {status: 429, body: {code: rate_limited}, headers: {retry-after: '~[1-9]\d*$'}}

grpc:
  status over its rate: RESOURCE_EXHAUSTED
  trailing metadata: {code: rate_limited, x-request-id: own, retry-after: <text>, grpc-retry-pushback-ms: <text>}
  health services: ["", inference.GRPCInferenceService, liveness]

metrics:
  gateway_version_requests_total: [counter, [code, model, version]]
  gateway_version_duration_seconds: [histogram, [model, version]]
  gateway_version_health: [gauge, [model, replica, state, version]]
  gateway_tenant_requests_total: [counter, [code, model, tenant]]
  gateway_tenant_items_total: [counter, [model, tenant]]
  gateway_tenant_seconds_total: [counter, [model, tenant]]
  gateway_tenant_tokens_total: [counter, [kind, model, tenant]]
  gateway_rate_limit_store_down: [gauge, []]
  gateway_rollout_state: [gauge, [name, state]]
  gateway_rollout_weight: [gauge, [name]]
  gateway_rollout_requests: [gauge, [name, side]]
  gateway_rollout_errors: [gauge, [name, side]]
  gateway_store_down: [gauge, []]
  gateway_config_reloads_total: [counter, [result]]
  gateway_config_refused: [gauge, []]
  gateway_model_loads_total: [counter, [model, result]]
  gateway_model_unloads_total: [counter, [model, reason]]
  gateway_first_token_seconds: [histogram, [model]]
  gateway_replicas_wanted: [gauge, [model]]
  gateway_merged_call_requests: [histogram, [model]]
  gateway_log_lines_dropped_total: [counter, []]
  gateway_captured_total: [counter, [model, result]]
# These need a fault. The tests that bring it about can read only the metrics that the docs list.
metrics of faults:
  gateway_rollout_rolled_back: [gauge, [cause, name]]
  gateway_rollout_latency_seconds: [gauge, [name, side]]
  gateway_rollout_agreement: [gauge, [name]]
  gateway_rollout_compared_total: [counter, [name, result]]
  gateway_loop_failures_total: [counter, [loop]]
  gateway_loop_failing: [gauge, [loop]]
  gateway_dropped_replies_total: [counter, [model]]
  gateway_ejections_total: [counter, [model]]
label_values:
  gateway_rollout_state: {state: [shadowing, stepping, done, rolled_back]}
  gateway_tenant_requests_total: {code: [ok, rate_limited]}
  gateway_tenant_tokens_total: {kind: [prompt, completion]}
  gateway_config_reloads_total: {result: [ok, error]}
  gateway_model_loads_total: {result: [ok]}
  gateway_captured_total: {result: [kept, replay]}

log_lines:
  - {message: request, subject: ada, code: forbidden}
  - {message: request, tenant: ops, model: puppet, version: "1"}
  - {message: a replay is not captured, request_id: <text>, tenant: ops, model: puppet}
  - {event: load, model: cold, replica: <text>, why: admin, result: ok, ms: <number>}

spans:
  - name: POST /v1/completions
    attributes:
      {gen_ai.operation.name: text_completion, gen_ai.provider.name: triton,
       gen_ai.request.model: vllm, gen_ai.request.max_tokens: 2, gen_ai.request.temperature: 0,
       gen_ai.request.stream: false, gen_ai.response.model: vllm, gen_ai.response.id: <text>,
       gen_ai.response.finish_reasons: <present>, gen_ai.usage.input_tokens: 1,
       gen_ai.usage.output_tokens: 2}
  - name: inference.GRPCInferenceService/ModelInfer
    attributes:
      {rpc.system.name: grpc, rpc.status_code: NOT_FOUND, rpc.response.status_code: NOT_FOUND,
       rpc.system: grpc, rpc.service: inference.GRPCInferenceService, rpc.method: ModelInfer}
