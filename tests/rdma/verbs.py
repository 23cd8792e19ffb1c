"""The client's end of a queue pair, set up as the comment in native/movers/rdma.h says."""

import random
import socket

from pyverbs import enums
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr

from tests.rdma.encoding import Segment, pack

DEVICE, PORT, GID_INDEX = "rxe0", 1, 1
CONNECT_FIELDS = "B16sHIIHBI"
REMOTE_READ, REMOTE_WRITE = enums.IBV_ACCESS_REMOTE_READ, enums.IBV_ACCESS_REMOTE_WRITE


class Region(MR):
    def segment(self, offset=0, length=None):
        length = self.length - offset if length is None else length
        return Segment(self.rkey, length, self.buf + offset)

    def contents(self):
        return self.read(self.length, 0)


class Endpoint:
    def __init__(self):
        self._context = Context(name=DEVICE)
        self._domain = PD(self._context)
        self._queue = CQ(self._context, 1)
        self._pair = QP(
            self._domain,
            QPInitAttr(qp_type=enums.IBV_QPT_RC, scq=self._queue, rcq=self._queue, cap=QPCap()),
        )
        attributes = QPAttr(port_num=PORT)
        attributes.pkey_index = 0
        attributes.qp_access_flags = REMOTE_READ | REMOTE_WRITE
        self._pair.to_init(attributes)
        self._port = self._context.query_port(PORT)
        self._mtu = 128 << self._port.active_mtu
        self._reads = min(self._context.query_device().max_qp_rd_atom, 255)
        self._psn = random.getrandbits(24)

    def offer(self):
        """The body of the client's RDMA_CONNECT."""
        return pack(
            CONNECT_FIELDS,
            self._context.query_gid_ex(PORT, GID_INDEX).gid_type,
            socket.inet_pton(socket.AF_INET6, self._context.query_gid(PORT, GID_INDEX).gid),
            self._port.lid,
            self._pair.qp_num,
            self._psn,
            self._mtu,
            self._reads,
            self._port.max_msg_sz,
        )

    def connect(self, answer):
        _, gid, lid, queue_pair, psn, mtu, reads, _ = answer.take(CONNECT_FIELDS)
        route = GlobalRoute(dgid=GID(gid.hex(":", 2)), sgid_index=GID_INDEX, hop_limit=64)
        attributes = QPAttr(port_num=PORT)
        attributes.ah_attr = AHAttr(dlid=lid, port_num=PORT, is_global=1, gr=route)
        attributes.dest_qp_num = queue_pair
        attributes.rq_psn = psn
        attributes.path_mtu = min(mtu, self._mtu).bit_length() - 8
        attributes.max_dest_rd_atomic = min(reads, self._reads)
        attributes.min_rnr_timer = 12
        self._pair.to_rtr(attributes)
        attributes.sq_psn = self._psn
        attributes.timeout = 14
        attributes.retry_cnt = attributes.rnr_retry = 6
        attributes.max_rd_atomic = 1
        self._pair.to_rts(attributes)

    def register(self, contents, access=REMOTE_READ | REMOTE_WRITE):
        region = Region(self._domain, len(contents), enums.IBV_ACCESS_LOCAL_WRITE | access)
        region.write(contents, len(contents))
        return region

    def close(self):
        self._context.close()
