from tuning.models.attachment import Attachment
from tuning.models.change import Change
from tuning.models.study import Study
from tuning.models.tuner import Mode, Tuner, TuningSettings

__all__ = ["Attachment", "Change", "Mode", "Study", "Tuner", "TuningSettings"]
