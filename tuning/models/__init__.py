from tuning.models.attachment import Attachment
from tuning.models.change import Change
from tuning.models.study import Study
from tuning.models.tuner import Mode, Tuner, TuningSettings
from tuning.models.write import Lease, Write

__all__ = ["Attachment", "Change", "Lease", "Mode", "Study", "Tuner", "TuningSettings", "Write"]
