"""Returns X. Its tensors and its batching are in no config: it gives them to Triton as it loads."""

import triton_python_backend_utils as triton


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        tensor = {"name": "X", "data_type": "TYPE_INT32", "dims": [-1]}
        config.add_input(tensor)
        config.add_output(tensor)
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def execute(self, requests):
        return [triton.InferenceResponse(request.inputs()) for request in requests]
