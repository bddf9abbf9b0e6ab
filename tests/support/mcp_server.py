"""An MCP server with real ones' habits. It speaks stdio, or HTTP on the listening socket whose number it is given."""

import os
import socket
import sys
import time
from pathlib import Path

import anyio
import mcp_types as types
import uvicorn
from mcp import MCPError
from mcp.server import Server
from mcp.server.stdio import stdio_server

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
POINTS = {"a": {"$ref": "#/$defs/Point"}, "b": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}}
TOOLS = [
    types.Tool(name="maths.add-x", input_schema={"type": "object", "properties": POINTS, "$defs": {"Point": POINT}}),
    types.Tool(name="act", description="Does as it is told.", input_schema={"type": "object"}),
]


async def list_tools(context, params):
    page = int(params.cursor or 0) if params else 0
    return types.ListToolsResult(tools=[TOOLS[page]], next_cursor=None if page else "1")


async def call_tool(context, params):
    given, how = params.arguments, params.arguments.get("how")
    print(f"called with {os.environ.get('SHOP_TOKEN')}", file=sys.stderr, flush=True)
    if Path("die").exists():
        os._exit(1)
    if how == "raise":
        raise MCPError(types.INVALID_PARAMS, "not like that")
    if how == "wait":
        await anyio.sleep_forever()
    if how == "freeze":
        time.sleep(600)
    if how == "image":
        picture = types.ImageContent(data="AAAA", mime_type="image/png")
        return types.CallToolResult(content=[picture], structured_content={"width": 1})
    text = f"bad key {os.environ.get('SHOP_TOKEN')}" if how else str(given["a"]["x"] + 1)
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=bool(how))


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


async def behind_a_gateway(scope, receive, send):
    if scope["type"] == "http" and (b"x-api-key", os.environ["SHOP_TOKEN"].encode()) not in scope["headers"]:
        status = 401
    elif scope["type"] == "http" and Path("busy").exists():
        Path("busy").unlink()
        status = 502
    else:
        return await app(scope, receive, send)
    await send({"type": "http.response.start", "status": status})
    return await send({"type": "http.response.body"})


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)
if sys.argv[1:]:
    app = server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(behind_a_gateway, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    print("a banner that is no JSON", flush=True)
    anyio.run(over_stdio)
