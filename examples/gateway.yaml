# The settings for the models in ./models. `make run-examples` serves them.
models:
  minilm:
    task: embeddings
    tokenizer: sentence-transformers/all-MiniLM-L6-v2
    truncate: end
  reranker:
    task: rerank
    tokenizer: cross-encoder/ms-marco-MiniLM-L6-v2
    truncate: end
  writer:
    task: chat
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
