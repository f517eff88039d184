"""The live lab's server. It serves one page and one WebSocket, and opens no file for any request."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from aiohttp import WSMsgType, web

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.lab.live import (
    REQUEST_ADAPTER,
    InjectFaultRequest,
    InstructRequest,
    KeyboardRequest,
    LiveEpisode,
    LiveEpisodeFactory,
    SceneRequest,
    StartEpisodeRequest,
    StopRequest,
    get_option,
)
from lunar_pilot.lab.pages import render_page

HOST = "127.0.0.1"
MAX_LIVE_EPISODES = 8
MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 2048  # a longer request gets an error message
MAX_MESSAGE_BYTES = 2**20  # a longer one closes the socket
MAX_CATCH_UP_SECONDS = 0.5  # how much of a delay an episode makes up by running faster
HEARTBEAT_SECONDS = 30
PAGE_HEADERS = {"X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


@web.middleware
async def _reject_foreign_requests(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Check Host and Origin: any site can make a browser call 127.0.0.1, or resolve its own name to it."""
    host = request.headers.get("Host", "")
    if host.lower().partition(":")[0] not in (HOST, "localhost"):
        raise web.HTTPForbidden(text=f"The lab answers only to the hosts {HOST} and localhost.")
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        raise web.HTTPForbidden(text="The lab answers only to its own page, and this came from another origin.")
    return await handler(request)


class LabServer:
    def __init__(self, factories: Mapping[str, LiveEpisodeFactory], executor: ThreadPoolExecutor) -> None:
        """`factories` are by task name. Episodes run on the one thread of `executor`, which loaded the models."""
        self.factories = factories
        self.episode_tasks: set[asyncio.Task[None]] = set()
        self._executor = executor
        self._sockets: set[web.WebSocketResponse] = set()
        catalog = [factory.describe_options() for factory in factories.values()]
        self._page = render_page("remote.js", "The landing lab", {"catalog": catalog})

    async def run_in_executor[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    async def _handle_page(self, request: web.Request) -> web.Response:
        return web.Response(text=self._page, content_type="text/html", headers=PAGE_HEADERS)

    async def _handle_socket(self, request: web.Request) -> web.WebSocketResponse:
        if len(self._sockets) >= MAX_CONNECTIONS:
            raise web.HTTPServiceUnavailable(text=f"The lab already has {MAX_CONNECTIONS} pages open: close one.")
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, heartbeat=HEARTBEAT_SECONDS, compress=False)
        self._sockets.add(socket)
        connection = ClientConnection(self, socket)
        try:
            await socket.prepare(request)
            async for message in socket:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    await connection.report_errors(connection.handle_request, message.data)
        finally:
            self._sockets.discard(socket)
            connection.stop_episode()
        return socket

    async def _close_sockets(self, _: web.Application) -> None:
        for socket in list(self._sockets):
            await socket.close()

    async def serve_forever(self, port: int, on_ready: Callable[[str], None]) -> None:
        """Listen on `port` until cancelled. `on_ready` is called with the page's URL."""
        application = web.Application(middlewares=[_reject_foreign_requests], client_max_size=MAX_REQUEST_BYTES)
        application.add_routes([web.get("/", self._handle_page), web.get("/flight", self._handle_socket)])
        application.on_shutdown.append(self._close_sockets)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, HOST, port).start()
            except OSError as error:
                reason = os.strerror(error.errno or 0)
                raise InputError(f"can't listen on port {port} ({reason}): choose another --port") from None
            on_ready(f"http://{HOST}:{runner.addresses[0][1]}")
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


class ClientConnection:
    """One browser page, which has at most one running episode."""

    def __init__(self, server: LabServer, socket: web.WebSocketResponse) -> None:
        self._server = server
        self._socket = socket
        self._episode: LiveEpisode | None = None
        self._episode_task: asyncio.Task[None] | None = None

    def stop_episode(self) -> None:
        if self._episode_task:
            self._episode_task.cancel()
            self._server.episode_tasks.discard(self._episode_task)
        self._episode = None
        self._episode_task = None

    async def report_errors[T](self, handler: Callable[[T], Awaitable[None]], argument: T) -> None:
        """Await `handler(argument)`, and send an InputError to the page as a message."""
        with suppress(ConnectionError):
            try:
                await handler(argument)
            except InputError as error:
                is_running = self._episode is not None
                await self._socket.send_json({"type": "error", "message": str(error), "is_running": is_running})

    async def handle_request(self, request_json: str | bytes) -> None:
        if len(request_json) > MAX_REQUEST_BYTES:
            raise InputError(f"the request is over the limit of {MAX_REQUEST_BYTES} bytes")
        with translate_validation_errors("the request"):
            request = REQUEST_ADAPTER.validate_json(request_json)
        match request:
            case StartEpisodeRequest():
                self._start_episode(request)
            case SceneRequest():
                factory = get_option("task", request.task, self._server.factories)
                scene = await self._server.run_in_executor(factory.build_scene, request)
                await self._socket.send_json({"type": "scene", "scene": scene.to_json()})
            case KeyboardRequest() if self._episode:
                self._episode.set_keyboard_action(request.action)
            case InjectFaultRequest() if episode := self._episode:
                await self._server.run_in_executor(episode.inject_fault, request.strength)
                if self._episode is episode:
                    await self._socket.send_json({"type": "fault", "strength": request.strength})
            case InstructRequest():
                if (episode := self._episode) is None:
                    raise InputError("no flight is running: send the instruction again to launch one")
                reply = await self._server.run_in_executor(episode.set_instruction, request.text)
                if self._episode is episode:
                    await self._socket.send_json(reply)
            case StopRequest():
                self.stop_episode()

    def _start_episode(self, request: StartEpisodeRequest) -> None:
        self.stop_episode()
        if len(self._server.episode_tasks) >= MAX_LIVE_EPISODES:
            raise InputError(f"{MAX_LIVE_EPISODES} flights are running, which is the limit: wait for one to end")
        self._episode_task = asyncio.create_task(self.report_errors(self._stream_episode, request))
        self._server.episode_tasks.add(self._episode_task)
        self._episode_task.add_done_callback(self._server.episode_tasks.discard)

    async def _stream_episode(self, request: StartEpisodeRequest) -> None:
        """Send the episode's steps at the requested pace."""
        factory = get_option("task", request.task, self._server.factories)
        episode = await self._server.run_in_executor(lambda: LiveEpisode(factory.create_setup(request), request))
        message = await self._server.run_in_executor(episode.run_steps)
        reply = None
        if request.instruction is not None:
            reply = await self._server.run_in_executor(episode.set_instruction, request.instruction)
        self._episode = episode
        loop = asyncio.get_running_loop()
        deadline = loop.time()
        try:
            await self._socket.send_json(episode.begin_message)
            if reply:
                await self._socket.send_json(reply)
            while "outcome" not in message:
                await self._socket.send_json(message)
                deadline = max(deadline + episode.message_interval_seconds, loop.time() - MAX_CATCH_UP_SECONDS)
                await asyncio.sleep(deadline - loop.time())
                message = await self._server.run_in_executor(episode.run_steps)
        finally:
            if self._episode is episode:
                self._episode = None
        await self._socket.send_json(message)
