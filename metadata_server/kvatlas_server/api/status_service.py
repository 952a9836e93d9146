"""The Status service."""

from dataclasses import dataclass

from kvatlas_proto.v1.status_pb2 import (
    HistoryRequest,
    HistoryResponse,
    ListRequestsRequest,
    ListRequestsResponse,
    StatusRequest,
    StatusResponse,
)
from kvatlas_server.api.access import AccessRole
from kvatlas_server.api.streams import Context, Service, open_to
from kvatlas_server.status.cluster_status import ClusterStatus
from kvatlas_server.status.history import PoolHistories
from kvatlas_server.status.requests import RecentRequests


@dataclass
class StatusService(Service):
    status: ClusterStatus
    histories: PoolHistories
    requests: RecentRequests

    @open_to(AccessRole.VIEWER, AccessRole.ADMIN)
    async def GetStatus(self, request: StatusRequest, _: Context) -> StatusResponse:
        return await (self.status.part if request.local else self.status.whole)(request.model)

    @open_to(AccessRole.VIEWER, AccessRole.ADMIN)
    async def GetHistory(self, request: HistoryRequest, _: Context) -> HistoryResponse:
        return await self.histories.find(request)

    @open_to(AccessRole.VIEWER, AccessRole.ADMIN)
    async def ListRequests(self, request: ListRequestsRequest, _: Context) -> ListRequestsResponse:
        return await self.requests.find(request)
