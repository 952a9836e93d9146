"""`kvatlas explain`."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvatlas import InvalidRequestError, SetupError
from kvatlas.transport.credentials import key_secret
from kvatlas.transport.files import decode_text, read_file
from kvatlas.transport.queries import PlaceOptions, Queries
from kvatlas_cli.admin import call, print_json, print_table, printable
from kvatlas_cli.options import Connection, Json, KeySecretFile, Model, new_app, with_connection
from kvatlas_cli.server import own_secret_path
from kvatlas_proto.v1.admin_pb2 import Candidate
from kvatlas_proto.v1.router_pb2 import Cost
from kvatlas_routing.salts import salt_for

_COSTS = [field.name for field in Cost.DESCRIPTOR.fields]
_FIELDS = ("tokens", "prompt_token_ids", "input_ids", "prompt")

app = new_app()


@app.command()
@with_connection
def explain(
    connection: Connection,
    *,
    tokens_file: Annotated[
        Path,
        Argument(help="Token ids: a JSON list, a /tokenize reply or plain numbers; - is stdin."),
    ],
    model: Model,
    session: Annotated[str | None, Option(help="The conversation's id.")] = None,
    salt: Annotated[str | None, Option(help="The request's cache salt.")] = None,
    tenant: Annotated[str, Option(help="The tenant of the request's API key.")] = "",
    lora: Annotated[str | None, Option(help="The LoRA adapter.")] = None,
    model_version: Annotated[str | None, Option(help="Pin this version.")] = None,
    zone: Annotated[str | None, Option(help="The router's zone.")] = None,
    pair: Annotated[bool, Option("--pair", help="Explain the prefill half of a pair.")] = False,
    key_secret_file: KeySecretFile = None,
    as_json: Json = False,
) -> None:
    """Show each node's overlap and cost for one prompt, and why the winner wins. Adds no load."""
    content = sys.stdin.buffer.read() if str(tokens_file) == "-" else read_file(tokens_file)
    secret = key_secret(key_secret_file) or (_gateways_secret() if tenant else b"")
    salt = salt_for(secret, tenant, salt)
    options = PlaceOptions(session=session, salt=salt, lora=lora, version=model_version, pair=pair)
    queries = Queries(secret, zone)
    query = queries.place(model, parse_token_ids(content), options)
    answer = call(connection, "Explain", query.place)
    if as_json:
        return print_json(answer)
    verdict = f"{answer.winner} wins: {answer.reason}" if answer.winner else answer.reason
    print(printable(f"{answer.prompt_tokens:,} tokens; {verdict}."))
    if answer.partial:
        print("A shard did not answer, so some nodes show nothing cached.")
    print("\nCosts are in milliseconds.")
    titles = [name.removesuffix("_ms").upper() for name in _COSTS]
    header = ("", "NODE", "CACHED", "ON GPU", *titles, "TOTAL", "")
    return print_table(header, (_row(c, answer.winner) for c in answer.candidates))


def _gateways_secret() -> bytes:
    if not (path := own_secret_path()).exists():
        raise SetupError("--tenant needs the fleet secret: give --key-secret-file")
    return key_secret(path)


def _row(candidate: Candidate, winner: str) -> list[object]:
    target, overlap = candidate.target, candidate.overlap
    cached = max(target.cached_tokens, overlap.cached_tokens)
    row: list[object] = ["*" * (target.node == winner), target.node, cached, overlap.gpu_tokens]
    if candidate.excluded:
        return [*row, *["-"] * (len(_COSTS) + 1), f"excluded: {candidate.excluded}"]
    costs = [getattr(target.cost, name) for name in _COSTS]
    return [*row, *costs, sum(costs), ""]


def parse_token_ids(content: bytes) -> list[int]:
    text = decode_text(content).strip()
    if not text.startswith(("[", "{")):
        words = [word.strip('"') for word in re.split(r"[\s,;]+", text) if word]
        # A leading zero is the tail of a number whose digits were grouped, as in 128 000.
        if odd := [word for word in words if not re.fullmatch(r"0|-?[1-9][0-9]{0,19}", word)]:
            raise InvalidRequestError(
                f"{odd[0][:40]!r} is not a token id; to tokenize text, use the engine's /tokenize"
            )
        tokens = [int(word) for word in words]
    else:
        try:
            tokens = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"the tokens are not valid JSON: {error}") from None
    if isinstance(tokens, dict):
        tokens = next(filter(None, map(tokens.get, _FIELDS)), None)
    if not (tokens and isinstance(tokens, list)):
        raise InvalidRequestError("there are no token ids; give a list, or one under 'tokens'")
    return tokens
