"""An OpenAI endpoint in front of vLLM's prefill and decode servers. Needs aiohttp, as vLLM does.

It asks a prefill server for one token, and passes the `kv_transfer_params` of that reply, with the
client's request, to a decode server. The blocks themselves never come through here.
"""

import argparse
import itertools
from collections.abc import AsyncIterator, Iterable
from typing import Any

import aiohttp
from aiohttp import web

BODY_BYTES_MAX = 64 << 20
# What shapes only the answer, and may not go with a single token.
DECODE_ONLY = ("stream", "stream_options", "n", "min_tokens", "max_completion_tokens")


def can_hand_over(body: dict[str, Any]) -> bool:
    """A reply has room for one prompt's blocks, and beam search hands over none."""
    prompt = body.get("prompt")
    several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return not (several or body.get("use_beam_search"))


async def relay(reply: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status)
    response.content_type = reply.content_type
    await response.prepare(request)
    try:
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError):
        # The status has gone out, so only a broken connection tells that the answer is not whole.
        if request.transport is not None:
            request.transport.abort()
    return response


class Proxy:
    def __init__(self, prefill: Iterable[str], decode: Iterable[str]) -> None:
        self.prefill, self.decode = itertools.cycle(prefill), itertools.cycle(decode)

    async def open_session(self, _: web.Application) -> AsyncIterator[None]:
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=3600)
        connector = aiohttp.TCPConnector(limit=1024, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self.session:
            yield

    async def complete(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise web.HTTPBadRequest(text="the body must be a JSON object\n")
        body.pop("kv_transfer_params", None)
        headers = {"Authorization": key} if (key := request.headers.get("Authorization")) else {}
        try:
            if can_hand_over(body):
                first = {name: value for name, value in body.items() if name not in DECODE_ONLY}
                first |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
                url = next(self.prefill) + request.path
                async with self.session.post(url, json=first, headers=headers) as reply:
                    if not reply.ok:
                        return await relay(reply, request)
                    body["kv_transfer_params"] = (await reply.json()).get("kv_transfer_params")
            url = next(self.decode) + request.path
            async with self.session.post(url, json=body, headers=headers) as reply:
                return await relay(reply, request)
        except aiohttp.ClientError as error:
            raise web.HTTPBadGateway(text=f"{url}: {error}\n") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", nargs="+", required=True, metavar="URL", help="used in turn")
    parser.add_argument("--decode", nargs="+", required=True, metavar="URL", help="used in turn")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    proxy = Proxy(arguments.prefill, arguments.decode)
    app = web.Application(client_max_size=BODY_BYTES_MAX)
    app.cleanup_ctx.append(proxy.open_session)
    app.router.add_post("/v1/completions", proxy.complete)
    app.router.add_post("/v1/chat/completions", proxy.complete)
    # A client that leaves closes the connection to the engine too, which aborts its request.
    web.run_app(app, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
