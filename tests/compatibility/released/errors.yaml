# By cause; incidents.py brings each about. Every body also has `error` and `request_id`.
a bad value: {status: 400, body: {code: invalid_request}}
a wrong method: {status: 405, body: {code: invalid_request}, headers: {allow: ~.*POST}}
no key: {status: 401, body: {code: unauthorized}, headers: {www-authenticate: Bearer}}
a change to the server: {status: 403, body: {code: forbidden}}
an unknown model: {status: 404, body: {code: not_found}}
an unknown route: {status: 404, body: {code: not_found}}
a stalled upload: {status: 408, body: {code: slow_body}}
a large body: {status: 413, body: {code: too_large}}
a full queue: &shed {status: 429, body: {code: overloaded}, headers: {retry-after: '~[1-9]\d*$'}}
a long wait: *shed
too many bytes: *shed
a deadline out of reach: *shed
a refusal by Triton's queue: *shed
a model that raises: {status: 502, body: {code: model_error}}
a model's own NOT_FOUND on /infer: {status: 502, body: {code: model_error}}
a model's own NOT_FOUND on /v2: {status: 404, body: {code: model_error}}
a model's own UNAVAILABLE on /v2: {status: 503, body: {code: model_error}}
a model's own UNSUPPORTED on /v2: {status: 501, body: {code: model_error}}
a model's own ALREADY_EXISTS on /v2: {status: 400, body: {code: model_error}}
a killed replica: {status: 502, body: {code: replica_lost}}
no replica: {status: 503, body: {code: unavailable}, headers: {retry-after: "1"}}
not ready:
  status: 503
  body: {code: unavailable, status: unavailable, ready: false}
  headers: {retry-after: "1"}
a short X-Timeout-Ms: &late {status: 504, body: {code: deadline_exceeded}}
a short timeout_ms: *late
a short ?timeout_ms: *late
# 500 `internal` takes a bug, so test_create_app.py adds a route that has one.
