"""Check a remote GPU, one step of the way at a time. What lies past a failure is skipped."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

import msgspec

from outboard import settings
from outboard.credentials import find_token
from outboard.diagnose.doctor.checks import Check, Verdict, failed, passed, skipped, warning
from outboard.errors import (
    BadSetting,
    CannotDeploy,
    HostUnreachable,
    OutboardError,
    Refused,
    ServerUnreachable,
)
from outboard.explain.explanations import explain_text
from outboard.remote import checks, deployment, dial, environment
from outboard.remote.login import Login
from outboard.remote.sockets import SocketFolder
from outboard.remote.target import Say, Target
from outboard.wire import handshake, proof
from outboard.wire.address import Address, parse_address

SLOW_ROUND_TRIP_SECONDS = 0.1
_STEPS = ("port", "protocol", "token", "versions", "CUDA on the server", "round trip")
_CONNECT = "rgpu-connect-failed"


def torch_version() -> str | None:
    with contextlib.suppress(ImportError):
        return importlib.metadata.version("torch")
    return None


def check_configured_server() -> list[Check]:
    try:
        address = parse_address(settings.OPSERVER.read(), settings.OPSERVER.name)
        return _completed(list(_check_server(address, find_token())))
    except BadSetting as error:
        return _completed([failed("settings", _CONNECT, str(error))])


def _completed(done: list[Check]) -> list[Check]:
    names = {check.name for check in done}
    return done + [skipped(step, "An earlier step failed.") for step in _STEPS if step not in names]


def _check_server(address: Address, token: str) -> Iterator[Check]:
    ours = torch_version()
    try:
        connection, welcome = dial.dial(address, token, handshake.Hello(ours or "0", True))
    except (ServerUnreachable, Refused) as error:
        step = {dial.NotAServer: 1, dial.OtherRelease: 1, Refused: 2}.get(type(error), 0)
        yield from (passed(name, f"It answers at {address}.") for name in _STEPS[:step])
        cause = "rgpu-version-mismatch" if isinstance(error, dial.OtherRelease) else _CONNECT
        yield failed(_STEPS[step], cause, str(error))
        return
    yield passed("port", f"It answers at {address}.")
    yield passed("protocol", f"It is an outboard server, of version {proof.DEVICE.version}.")
    yield passed("token", "Each side has proved that it has it.")
    yield _check_versions(ours, welcome.torch_version)
    try:
        seconds = checks.try_session(connection)
    except CannotDeploy as error:
        yield failed(_STEPS[4], explain_text(str(error)).cause or "rgpu-session-lost", str(error))
        return
    if welcome.device.type == "cuda":
        yield passed(_STEPS[4], f"An operation ran on {welcome.device.gpus[0].name}.")
    else:
        remedy = "Start or deploy the server with `--device cuda`, on a machine that has a GPU."
        yield failed(_STEPS[4], "no-visible-gpu", "The server works, but in CPU test mode.", remedy)
    detail = f"{1000 * seconds:.2f} ms, which each read of a value costs."
    is_slow = seconds > SLOW_ROUND_TRIP_SECONDS
    yield warning(_STEPS[5], "rgpu-round-trips", detail) if is_slow else passed(_STEPS[5], detail)


def _check_versions(ours: str | None, theirs: str) -> Check:
    detail = f"torch {ours or 'is missing'} here, and {theirs} on the server."
    if ours is None:
        return skipped("versions", detail)
    if handshake.release_of(ours) == handshake.release_of(theirs):
        return passed("versions", detail)
    status = warning if settings.ALLOW_VERSION_MISMATCH.read() else failed
    return status("versions", "rgpu-version-mismatch", detail)


def check_host(target: Target, say: Say) -> list[Check]:
    done: list[Check] = []
    try:
        with contextlib.closing(Login(target, say)) as login:
            login.check_host_key()
            done.append(passed("ssh", f"Logged in to {target.host}."))
            environment.inspect_named(login, target, [])
            done += _check_deployment(login)
    except OutboardError as error:
        cause = "rgpu-deploy-failed" if isinstance(error, CannotDeploy) else _CONNECT
        done.append(failed("host" if done else "ssh", cause, " ".join(str(error).split())))
    return _completed(done)


def _check_deployment(login: Login) -> Iterator[Check]:
    servers = [
        server
        for server in deployment.survey(login).servers
        if server.is_ready and not server.is_for_shim
    ]
    if not servers:
        yield from _why_no_server(login)
        return
    server = servers[-1]
    yield passed("server", f"It runs at {server.address}, with {server.sessions} session(s).")
    if server.device != "cpu":
        yield from _hosts_own_checks(login.ask("doctor", server.name))
    with contextlib.closing(SocketFolder()) as folder:
        address = folder.socket("server")
        try:
            login.forward(address, server.address)
            checks.check_tunnel(address, server.token)
        except (CannotDeploy, HostUnreachable) as error:
            yield failed("tunnel", _CONNECT, str(error))
            return
        yield passed("tunnel", "It reaches the server.")
        yield from _check_server(address, server.token)


def _hosts_own_checks(output: str) -> Iterator[Check]:
    try:
        theirs = msgspec.json.decode(output, type=Verdict).checks
    except msgspec.DecodeError:
        theirs = (skipped("doctor", "It gave no verdict there."),)
    return (msgspec.structs.replace(check, name=f"host: {check.name}") for check in theirs)


def _why_no_server(login: Login) -> Iterator[Check]:
    facts, host = login.ask("facts"), login.target.host
    if facts["driver"]:
        yield passed("host: driver", facts["driver"])
    else:
        cause = explain_text(facts["driver_problem"] or "").cause or "no-nvidia-driver"
        yield failed("host: driver", cause, f"{host} has no working NVIDIA driver.")
    diagnosis = explain_text("\n".join(login.ask("logs").splitlines()[-5:]))
    detail = f"None is running on {host}." + (
        f" Its log ends: {diagnosis.text}" if diagnosis.cause else ""
    )
    remedies = diagnosis.remedies or (f"Run `outboard deploy {host}`.",)
    yield failed("server", diagnosis.cause or "rgpu-deploy-failed", detail, *remedies)
