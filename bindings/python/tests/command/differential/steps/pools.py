"""Pools of stream-ordered memory."""

from .. import buffers
from ..arguments import Answer, New, Struct, one_of, with_note
from ..deck import step
from ..objects import (
    DESCRIPTOR,
    MIB,
    NOT_EXPORTABLE,
    ON_HOST_NUMA,
    Pool,
    access,
    constants,
    location,
    pool_properties,
)

ATTRIBUTES = constants(
    1,
    """REUSE_FOLLOW_EVENT_DEPENDENCIES REUSE_ALLOW_OPPORTUNISTIC REUSE_ALLOW_INTERNAL_DEPENDENCIES
    RELEASE_THRESHOLD RESERVED_MEM_CURRENT RESERVED_MEM_HIGH USED_MEM_CURRENT USED_MEM_HIGH""",
)
ALL = 2**64 - 1


def new_pool(p, **properties):
    pool = Pool(p.name("pool"), p.device)
    p.call("cuMemPoolCreate", New(pool), pool_properties(p.device, **properties))
    return pool


def any_pool(p):
    created = [pool for pool in p.created_pools if pool.device == p.device]
    return p.pick([p.default_pools[p.device], *created])


def set_attribute(p, pool, name, value):
    p.call("cuMemPoolSetAttribute", pool, ATTRIBUTES[name], Struct("Q", value))


def ask_statistics(p, pool, knows_reserve=False):
    """How much a pool reserves is its own choice, but it is at least what is in use."""
    p.settle()
    p.call("cuCtxSynchronize")
    for when in ("CURRENT", "HIGH"):
        p.call("cuMemPoolGetAttribute", pool, ATTRIBUTES[f"USED_MEM_{when}"], used := Answer())

        def describe(value, used=used):
            text = "enough" if value >= (used.value or 0) else "too_little"
            return with_note("0" if knows_reserve and value == 0 else text, value)

        p.call("cuMemPoolGetAttribute", pool, ATTRIBUTES[f"RESERVED_MEM_{when}"], Answer(describe))


@step(4)
def renew_pool(p):
    """The one that goes may be current, and may have buffers."""
    p.created_pools.append(new_pool(p, export=p.pick([NOT_EXPORTABLE] * 2 + [DESCRIPTOR])))
    if len(p.created_pools) > 2:
        pool = p.created_pools.pop(p.random.randrange(2))
        p.call("cuMemPoolDestroy", pool)
        if p.current_pools[pool.device] is pool:
            p.current_pools[pool.device] = p.default_pools[pool.device]


@step(8)
def allocate_from_pool(p):
    pool = p.pick([any_pool(p), any_pool(p), p.uncounted_pools[p.device]])
    buffers.keep(p, buffers.fill(p, buffers.new_pooled(p, buffers.any_size(p), pool)))


@step(3)
def choose_pool(p):
    p.current_pools[p.device] = any_pool(p)
    p.call("cuDeviceSetMemPool", p.device, p.current_pools[p.device])


@step(3)
def ask_for_pool(p):
    describe = one_of(*p.default_pools, *p.created_pools)
    p.call("cuDeviceGetMemPool", Answer(describe), p.device)
    p.call("cuDeviceGetDefaultMemPool", Answer(describe), p.device)
    p.call("cuMemGetMemPool", Answer(describe), location(p.device), 1)
    p.call("cuMemGetDefaultMemPool", Answer(describe), location(p.device), 1)


@step(4)
def configure_pool(p):
    pool, names = any_pool(p), list(ATTRIBUTES)[:4]
    name = p.pick([*names, "RELEASE_THRESHOLD"])
    values = [0, 3 * MIB, 64 * MIB, ALL] if name == "RELEASE_THRESHOLD" else [0, 1]
    set_attribute(p, pool, name, p.pick(values))
    for name in names:
        p.call("cuMemPoolGetAttribute", pool, ATTRIBUTES[name], Answer())


@step(6)
def ask_pool_statistics(p):
    ask_statistics(p, any_pool(p))


@step(2)
def reset_pool_peaks(p):
    p.settle()
    p.call("cuCtxSynchronize")
    set_attribute(p, pool := any_pool(p), "USED_MEM_HIGH", 0)
    set_attribute(p, pool, "RESERVED_MEM_HIGH", 0)
    ask_statistics(p, pool)


@step(3)
def trim_pool(p):
    p.call("cuMemPoolTrimTo", any_pool(p), p.pick([0, MIB, 64 * MIB]))


@step(3)
def empty_pool(p):
    pool, stream = new_pool(p), p.any_stream()
    set_attribute(p, pool, "RELEASE_THRESHOLD", p.pick([0, ALL]))
    ask_statistics(p, pool, knows_reserve=True)
    buffer = buffers.new_pooled(p, buffers.any_size(p), pool, stream)
    ask_statistics(p, pool, knows_reserve=True)
    p.destroy("cuMemFreeAsync", buffer, stream, on=stream)
    ask_statistics(p, pool, knows_reserve=True)
    p.call("cuMemPoolTrimTo", pool, 0)
    ask_statistics(p, pool, knows_reserve=True)
    p.destroy("cuMemPoolDestroy", pool)


@step(1)
def free_pooled_at_once(p):
    pool = new_pool(p)
    buffer = buffers.new_pooled(p, buffers.any_size(p), pool)
    p.settle()
    p.destroy("cuMemFree_v2", buffer)
    p.call("cuMemPoolGetAttribute", pool, ATTRIBUTES["USED_MEM_CURRENT"], Answer())
    p.destroy("cuMemPoolDestroy", pool)


@step(1)
def exceed_pool(p):
    """The driver rounds the maximum up, so no size is near it."""
    pool = new_pool(p, max_size=32 * MIB)
    made = [buffers.new_pooled(p, size * MIB, pool) for size in (8, 160, 8)]
    for buffer in made:
        buffers.free(p, buffer)
    p.destroy("cuMemPoolDestroy", pool)


@step(1)
def use_host_pool(p):
    pool = Pool(p.name("host_pool"), p.device)
    p.call("cuMemPoolCreate", New(pool), pool_properties(0, kind=ON_HOST_NUMA))
    is_usable = p.call("cuMemPoolSetAccess", pool, access(p.device), 1)
    buffer = buffers.new_pooled(p, MIB, pool)
    with p.only_if(is_usable):
        buffers.fill(p, buffer)
        p.settle()
        buffers.check(p, buffer)
    buffers.free(p, buffer)
    p.settle()
    p.destroy("cuMemPoolDestroy", pool)


@step(2)
def ask_pool_access(p):
    pool = any_pool(p)
    for device in range(len(p.primaries)):
        p.call("cuMemPoolGetAccess", Answer(), pool, location(device))
