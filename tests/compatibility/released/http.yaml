# Requests, and what their replies must hold; record.py explains the notation.
# `send` is given to httpx. The status is 200 unless stated. All need a key, unless `open`.

- {route: GET /health/live, open: true, body: &live {status: ok, live: true}}
- {route: GET /v2/health/live, open: true, body: *live}
- {route: GET /health/ready, open: true, body: &ready {status: ok, ready: true}}
- {route: GET /v2/health/ready, open: true, body: *ready}
- {route: GET /health/triton, open: true, body: {status: ok}}
- {route: HEAD /health/ready, open: true}
- {route: GET /health/deep, open: true, body: {status: ok, replicas: {}}}
- route: GET /health/deep?model=puppet
  open: true
  body:
    status: ok
    replicas:
      REPLICA:
        up: true
        last_error: null
        models:
          puppet:
            state: healthy
            reason: <text>
            latency_ms: <number>
            transport: ~(shm|grpc)$
            last_error: null
- {route: GET /metrics, headers: {content-type: ~text/plain}}
- {route: GET /, open: true, headers: {content-type: ~text/html}}
- route: GET /status
  body:
    state: ~(ok|degraded)$
    ready: true
    summary: <text>
    total: {requests_per_second: <number>, errors: <number>, refusals: <number>}
    models: [{name: puppet, queued: <number>, merged: false, versions: [{version: "1"}]}]
- {route: GET /docs, headers: {content-type: ~text/html}}
- {route: GET /openapi.json, body: {openapi: ~3\., paths: {/infer: {post: {}}}}}

- route: GET /models
  body:
    models:
      - &puppet
        name: puppet
        versions: ["1"]
        health: healthy
        inputs: [{name: X, datatype: FP32, shape: [-1], optional: false}]
        outputs: [{name: Y, datatype: FP32, shape: [-1]}]
        max_batch_size: 0
        decoupled: false
        stateful: false
      - {name: counter, decoupled: true}
      - {name: total, stateful: true, max_batch_size: 8}
- route: GET /models/puppet
  body: {<<: *puppet, example: {model: puppet, inputs: {X: <present>}}}
- route: GET /models/puppet/openapi.json
  body:
    openapi: ~3\.1
    paths: {/infer: {post: {operationId: infer}}}
    components:
      schemas:
        Request: {}
        Inputs: {required: [X]}
        Form: {required: [X]}
        Reply: {}
        Outputs: {properties: {Y: {}}}
        Error: {}
- route: GET /models/total/openapi.json?version=1
  body: {info: {version: "1"}, components: {schemas: {Batch: {}, Parameters: {}}}}

- route: POST /infer
  about: every field and header
  send:
    json:
      model: puppet
      version: "1"
      inputs: {X: [0.1, "NaN", "Infinity", "-Infinity"]}
      outputs: [Y]
      parameters: {sleep_ms: 0}
      timeout_ms: 50000
      id: own
    headers: {X-Request-Id: "a0_.:/+=@-", X-Timeout-Ms: "50000", X-Priority: high}
  headers:
    content-type: application/json
    x-request-id: "a0_.:/+=@-"
    server-timing: ~(?=.*decode;dur=\d)(?=.*queue;dur=\d)(?=.*triton;dur=\d)(?=.*encode;dur=\d)
  body: {id: own, model: puppet, version: "1", outputs: {Y: [0.1, "NaN", "Infinity", "-Infinity"]}}
- route: POST /infer?model=puppet&version=1&timeout_ms=50000
  send: {json: {inputs: {X: [1]}}, headers: {X-Request-Id: r1, X-Priority: low}}
  body: {id: r1, outputs: {Y: [1]}}
- route: POST /infer
  about: what reaches the model
  send:
    json: {model: parameters, id: own, parameters: {word: w}}
    headers:
      X-Request-Id: r2
      X-Priority: normal
      traceparent: 00-abababababababababababababababab-cdcdcdcdcdcdcdcd-01
      tracestate: vendor=7
  body:
    outputs:
      PARAMETERS:
        - '~(?=.*"word": "w")(?=.*"id": "own")(?=.*"x-request-id": "r2")(?=.*"00-(ab)+-(cd)+-01")(?=.*"vendor=7")'
- route: POST /infer
  about: an unknown priority
  send: {json: {model: puppet, inputs: {X: [1]}}, headers: {X-Priority: soon}}
  status: 400
- route: POST /infer
  about: bytes that are not UTF-8
  send: {json: {model: text, inputs: {TEXT: {b64: /w==}}}}
  body: {outputs: {TEXT: [{b64: /w==}]}}
- route: POST /infer
  about: a batch that is split
  send: {json: {model: text, inputs: {TEXT: [a, b, c]}}, headers: {X-Split-Batch: "true"}}
  body: {outputs: {TEXT: [[a], [b], [c]]}}
- route: POST /infer
  about: a batch that nobody has said may be split
  send: {json: {model: text, inputs: {TEXT: [a, b, c]}}}
  status: 400
  body: {code: invalid_request}
- route: POST /infer
  about: a form
  send: {data: {model: text, id: own}, files: {TEXT: cat}}
  body: {id: own, outputs: {TEXT: [cat]}}
- route: POST /infer?model=text
  about: a file as the body
  send: {content: cat, headers: {Content-Type: image/jpeg}}
  body: {outputs: {TEXT: [cat]}}
- route: POST /infer
  about: a sequence
  send:
    json:
      model: total
      inputs: {X: 5}
      parameters: {sequence_id: 7, sequence_start: true, sequence_end: true}
  body: {outputs: {TOTAL: [5]}}
- route: POST /infer
  about: a collected stream
  send: {json: {model: counter}}
  body: {responses: [&first {id: <text>, model: counter, version: "1", outputs: {N: [0]}}]}
- route: POST /infer
  about: a stream
  send: {json: {model: counter}, headers: {Accept: text/event-stream}}
  headers: &stream
    content-type: ~text/event-stream
    cache-control: ~.*no-cache
    x-accel-buffering: "no"
  events: [{event: null, data: *first}, {event: done, data: {responses: 1}}]
- route: POST /infer
  about: a stream that falls silent
  send:
    json: {model: counter, parameters: {count: 2, stall_at: 1}}
    headers: {Accept: text/event-stream}
  line: ": heartbeat"
- route: POST /infer
  about: a stream that fails
  send:
    json: {model: counter, parameters: {count: 2, fail_at: 1}}
    headers: {Accept: text/event-stream}
  events: [{event: error, data: {error: <text>, code: model_error, request_id: <text>}}]

- route: GET /v2
  body:
    name: triton
    version: <text>
    extensions:
      <includes>: [binary_tensor_data, classification, generate, model_configuration, parameters,
                   schedule_policy, sequence, statistics]
- route: [GET /v2/models/puppet, GET /v2/models/puppet/versions/1]
  body:
    name: puppet
    versions: ["1"]
    platform: python
    inputs: [{name: X, datatype: FP32, shape: [-1]}]
    outputs: [{name: Y, datatype: FP32, shape: [-1]}]
- route: [GET /v2/models/puppet/ready, GET /v2/models/puppet/versions/1/ready]
  body: {name: puppet, ready: true}
- route: [GET /v2/models/puppet/config, GET /v2/models/puppet/versions/1/config]
  body: {name: puppet, max_batch_size: 0, input: [{name: X, data_type: TYPE_FP32, dims: [-1]}]}
- route: [GET /v2/models/stats, GET /v2/models/puppet/stats, GET /v2/models/puppet/versions/1/stats]
  body: {model_stats: [{name: puppet, version: "1", inference_count: <number>, inference_stats: {}}]}
- route: [POST /v2/repository/index, POST /v2/repository/any/index]
  send: {json: {ready: true}}
  body: [{name: puppet, version: "1", state: READY}]
- route: [POST /v2/models/puppet/infer, POST /v2/models/puppet/versions/1/infer]
  send:
    json:
      id: own
      parameters: {priority: 0, timeout: 50000000}
      inputs: &x [{name: X, datatype: FP32, shape: [1], data: [2]}]
      outputs: [{name: Y}]
    headers: {Accept-Encoding: gzip}
  headers: {content-encoding: gzip, server-timing: <text>}
  body:
    id: own
    model_name: puppet
    model_version: "1"
    outputs: [{name: Y, datatype: FP32, shape: [1], data: [2]}]
- route: POST /v2/models/puppet/infer
  about: binary tensors
  send:
    content: '{"inputs":[{"name":"X","datatype":"FP32","shape":[1],"parameters":{"binary_data_size":4}}],"parameters":{"binary_data_output":true}}abcd'
    headers: {Inference-Header-Content-Length: "132", Accept-Encoding: deflate}
  headers:
    content-type: application/octet-stream
    content-encoding: deflate
    inference-header-content-length: ~\d+$
  body: {outputs: [{name: Y, parameters: {binary_data_size: 4}}]}
- route: POST /v2/models/puppet/infer
  about: classification
  send: {json: {inputs: *x, outputs: [{name: Y, parameters: {classification: 1}}]}}
  body: {outputs: [{name: Y, datatype: BYTES, data: ["2.000000:0"]}]}
- route: [POST /v2/models/puppet/generate, POST /v2/models/puppet/versions/1/generate]
  send: {json: {id: own, X: 2, parameters: {sleep_ms: 0}}}
  body: {id: own, model_name: puppet, model_version: "1", Y: 2}
- route:
    - POST /v2/models/counter/generate_stream
    - POST /v2/models/counter/versions/1/generate_stream
  send: {json: {count: 1}}
  headers: *stream
  events: [{event: null, data: {model_name: counter, model_version: "1", N: 0}}]
- route: GET /v2/models/nothing
  status: 404
  body: {error: "~Request for unknown model: ", code: not_found}
- route:
    - POST /v2/repository/models/puppet/load
    - POST /v2/repository/models/puppet/unload
    - POST /v2/repository/any/models/puppet/load
    - POST /v2/repository/any/models/puppet/unload
    - GET /v2/systemsharedmemory/status
    - POST /v2/systemsharedmemory/region/r/register
    - GET /v2/cudasharedmemory/status
    - POST /v2/cudasharedmemory/region/r/register
    - GET /v2/trace/setting
    - POST /v2/trace/setting
    - GET /v2/models/puppet/trace/setting
    - POST /v2/models/puppet/versions/1/trace/setting
    - GET /v2/logging
    - POST /v2/logging
  status: 403
  body: {code: forbidden}
