from tuning.models.change import Change
from tuning.models.study import Study
from tuning.models.tuner import Mode, Tuner, TuningSettings

__all__ = ["Change", "Mode", "Study", "Tuner", "TuningSettings"]
