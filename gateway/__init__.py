"""An async REST gateway for NVIDIA Triton. The one public name is `gateway.app.create_app`."""
