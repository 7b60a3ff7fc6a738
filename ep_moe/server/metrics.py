"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ep_moe.engine.scheduler import Stats

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 150, 600
_STATS = {
    "running": ("samples_running", "Samples in the batch"),
    "waiting": ("samples_waiting", "Samples that wait for a place in the batch"),
    "free_blocks": ("kv_blocks_free", "Blocks of the KV cache that no sample holds"),
    "total_blocks": ("kv_blocks", "Blocks of the KV cache"),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "ep_moe_requests", "Requests for completions. 499: the client left", ["status"], registry=registry
        )
        self.queued = Gauge("ep_moe_samples_queued", "Samples that count towards --max-queue", registry=registry)
        self.prompt_tokens = Counter("ep_moe_prompt_tokens", "Tokens in accepted prompts", ["rank"], registry=registry)
        self.new_tokens = Counter("ep_moe_generated_tokens", "New tokens", ["rank"], registry=registry)
        self.first_token = Histogram(
            "ep_moe_time_to_first_token_seconds", "From a request's arrival", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "ep_moe_request_duration_seconds", "Of answered requests", buckets=_SECONDS, registry=registry
        )
        self._stats = {
            field: Gauge(f"ep_moe_{name}", meaning, ["rank"], registry=registry)
            for field, (name, meaning) in _STATS.items()
        }

    def show(self, stats: dict[int, Stats]) -> None:
        for rank, own in stats.items():
            for counter in (self.prompt_tokens, self.new_tokens):
                counter.labels(rank)  # a rank that has had no request shows 0
            for field, gauge in self._stats.items():
                gauge.labels(rank).set(getattr(own, field))
