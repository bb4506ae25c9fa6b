from typing import Any

import litserve
from served import chosen, setting


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.model = chosen()

    def decode_request(self, request: dict) -> Any:
        return request["input"]

    def predict(self, x: Any) -> Any:
        return self.model.predict(x) if self.max_batch_size > 1 else self.model.predict([x])[0]

    def encode_response(self, output: Any) -> dict:
        return {"output": output}


if __name__ == "__main__":
    api = Api(max_batch_size=setting("BATCH"), batch_timeout=setting("WAIT_MS") / 1000)
    server = litserve.LitServer(
        api, accelerator="cpu", timeout=False, fast_queue=bool(setting("FAST_QUEUE"))
    )
    server.run("127.0.0.1", setting("PORT"), log_level="error", generate_client_file=False)
