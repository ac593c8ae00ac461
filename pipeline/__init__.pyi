# The public API. `lazy_loader` derives `__all__` from these imports.
from .building.execute import BuildReport as BuildReport
from .building.execute import build as build
from .building.plan import Plan as Plan
from .building.planner import plan as plan
from .building.status import Status as Status
from .building.status import store_status as store_status
from .errors import DermprepError as DermprepError
from .feature_tables import FeatureTable as FeatureTable
from .feature_tables import feature_table as feature_table
from .lighting_correction import correct as correct
from .outputs.custom import Channel as Channel
from .outputs.source_image import compute_channels as compute_channels
from .progress import Progress as Progress
from .store.reader import Store as Store
from .store.reader import open_store as open_store
from .store_export import export as export
