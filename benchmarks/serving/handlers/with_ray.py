import asyncio
import os
import signal
from typing import Any

import ray
from ray import serve
from served import chosen, setting


@serve.deployment(
    max_ongoing_requests=1024, logging_config={"enable_access_log": False, "log_level": "WARNING"}
)
class Deployment:
    def __init__(self) -> None:
        self.model = chosen()
        self.is_quick = os.environ["BENCH_MODEL"] == "Nothing"
        self.is_batched = setting("BATCH") > 1 or not self.is_quick

    @serve.batch(max_batch_size=setting("BATCH"), batch_wait_timeout_s=setting("WAIT_MS") / 1000)
    async def batched(self, inputs: list[Any]) -> list[Any]:
        if self.is_quick:
            return self.model.predict(inputs)
        return await asyncio.to_thread(self.model.predict, inputs)

    async def __call__(self, request: Any) -> dict[str, Any]:
        x = (await request.json())["input"]
        return {"output": await self.batched(x) if self.is_batched else self.model.predict([x])[0]}


if __name__ == "__main__":
    ray.init(include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
    serve.start(http_options={"host": "127.0.0.1", "port": setting("PORT")})
    serve.run(Deployment.bind())
    signal.pause()
