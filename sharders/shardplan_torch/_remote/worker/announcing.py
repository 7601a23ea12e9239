"""A worker's side of a rendezvous: it tells the launcher there where it listens."""

from collections.abc import Callable
from time import monotonic, sleep

from shardplan import RankDownError
from shardplan_torch._remote.address import Address, own_address_towards, resolve
from shardplan_torch._remote.connection import cause_of, connect, refused_at
from shardplan_torch._remote.notes import LOG
from shardplan_torch._remote.tls import Credentials
from shardplan_torch._remote.wire import Announcement, RefusedError
from shardplan_torch._remote.worker.worker import RankWorker

_WAITING_S = 0.2
_SERVING_S = 5.0  # a launcher whose host has died leaves its link open for a while
# During a reload, a launcher may refuse a worker under one plan and take it under the other.
_REFUSED_S = 1.0


def announce(
    worker: RankWorker,
    rendezvous: Address,
    credentials: Credentials,
    listen: Callable[[str], Address],
) -> None:
    """Announces the worker at a rendezvous, until the worker drains. `listen` is called once, with
    this host's address on the way to the launcher, and gives the address to announce.

    A worker that is refused ends with an error. One that has served stays, so that a wrongly
    started launcher cannot stop a fleet.
    """
    own, said, next_at = None, "", 0.0
    while not worker.draining.is_set():
        is_attached, message = bool(worker.inventory.attached()), ""
        why, since = worker.refusal or ("", monotonic())
        refusal = why if monotonic() > since + _REFUSED_S and not is_attached else ""
        try:
            if not is_attached or monotonic() > next_at:
                launcher = Address(resolve(rendezvous.host), rendezvous.port)
                own = own or listen(own_address_towards(launcher))
                greeting = Announcement(address=str(own), names=credentials.current()[0].names)
                connect(launcher, [rendezvous.host], credentials, greeting, 0).channel.close()
                next_at = monotonic() + _SERVING_S
        except RefusedError as error:
            refusal = str(error)
            message = refused_at(rendezvous, refusal)
        except OSError as error:
            message = f"waiting for a launcher at {rendezvous}: {cause_of(error)}"
        if refusal and not worker.has_served:
            raise RankDownError(*worker.offer.place, refused_at(rendezvous, refusal))
        if message and message != said:
            LOG.info("%s", message)
        said = message
        sleep(_WAITING_S)
