"""A connector for vLLM that has a prompt's cache only once it has been asked for it many times."""

from collections import Counter

import amx  # noqa: F401
from vllm.distributed.kv_transfer.kv_connector.v1.decode_bench_connector import DecodeBenchConnector

_asked = Counter()


class SlowConnector(DecodeBenchConnector):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        _asked[request.request_id] += 1
        if _asked[request.request_id] < request.num_prompt_tokens:
            return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)
