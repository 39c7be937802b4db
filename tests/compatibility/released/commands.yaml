# Arguments, and the exit code. 2 is for arguments that are not understood, so 1 shows that they
# were: those runs stop at a config file that is missing, or at an option that Triton refuses.
--version: 0
--help: 0
serve --no-such-flag: 2
demo --host 127.0.0.1 --port {port} --grpc-port {port} --workers 2 --config missing.yaml -- --log-info=false: 1
doctor --host 127.0.0.1 --port {port} --workers 2 --config {config} --triton {triton} --triton {triton}: 0
check --config {config}: 0
keys new --file missing.yaml/team.keys --expires 30d: 1
check --config missing.yaml: 1
serve --host 127.0.0.1 --port {port} --grpc-port {port} --workers 2 --triton {triton} --config missing.yaml: 1
serve --model-repository missing.yaml: 1
doctor --strict --grpc-port {port} --config missing.yaml --model-repository {repository} -- --log-info=false: 1
triton --host 127.0.0.1 -- --no-such-option: 1
batch missing.yaml --model m --out out.jsonl --url http://127.0.0.1:{port} --keep id --keep name: 1
batch missing.yaml --model m --out out.jsonl --timeout-ms 500 --encoding cp1252 --separator tab --decimal , --quotes none --header 2: 1
requests --config missing.yaml --id a --model m --tenant t --since 2h: 1
requests --dir missing.yaml: 1
replay --dir missing.yaml --to m:2 --url http://127.0.0.1:{port} --tolerance 0.01 --force --timeout-ms 500: 1
replay --config missing.yaml --id a --model m --tenant t --since 2h --to m --cosine 0.99: 1
replay --dir missing.yaml --to m --top 1: 1
