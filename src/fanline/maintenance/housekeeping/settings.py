from fanline.settings import EnvironmentSettings, Seconds


class HousekeepingSettings(EnvironmentSettings):
    retention: Seconds = 14 * 24 * 3600
