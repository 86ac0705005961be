"""RSSI formats, and the validation that tables, the library and the gRPC API share."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError
from radioscape.radiomap.survey import Scans

RSSI_FORMATS = {
    "dbm": (1.0, 0.0),
    "unsigned-dbm": (-1.0, 0.0),
    "percent": (0.5, -100.0),  # Windows wlanSignalQuality: 0 is -100 dBm and 100 is -50 dBm
    "percent-nmcli": (0.6, -100.0),  # NetworkManager nm_wifi_utils_level_to_quality: 100 is -40 dBm
}
"""For each format, the scale and the offset in dBm that convert a positive value to dBm."""

UNKNOWN_RSSI_DBM = -1  # airodump-ng's sentinel for a transmitter whose power was not measured
_MAX_RSSI_DBM = 30  # 1 W, the highest conducted power that 47 CFR 15.247 allows
_NEAR_ZERO_DBM = -10  # real positive readings occur only in data whose negative readings approach 0 dBm


def find_invalid_rssi(
    rssi_dbm: NDArray[np.float32], reference_dbm: NDArray[np.float32] | None = None
) -> NDArray[np.bool_]:
    """Return a mask of the positive values that are implausible as dBm.

    Parameters
    ----------
    rssi_dbm
        The readings to validate.
    reference_dbm
        Other readings from the same site, which may show that it has readings near 0 dBm.
    """
    is_positive = rssi_dbm > 0
    if is_positive.any():
        for values in (rssi_dbm, reference_dbm):
            if values is not None and ((values >= _NEAR_ZERO_DBM) & (values < 0) & (values != UNKNOWN_RSSI_DBM)).any():
                return rssi_dbm > _MAX_RSSI_DBM
    return is_positive


def validate_scans(scans: Scans, missing_dbm: float | None = None, reference: Scans | None = None) -> Scans:
    """Return `scans` without the sentinels -1 and `missing_dbm`.

    Parameters
    ----------
    scans
        Readings in dBm.
    missing_dbm
        A value that means "not detected".
    reference
        The survey's scans, if known. See `find_invalid_rssi`.

    Raises
    ------
    InputError
        If a reading is positive and implausible as dBm.
    """
    rssi_matrix = scans.rssi_matrix
    is_sentinel = rssi_matrix.data == UNKNOWN_RSSI_DBM
    if missing_dbm is not None:
        is_sentinel |= rssi_matrix.data == np.float32(missing_dbm)
    if is_sentinel.any():
        rssi_matrix = rssi_matrix.copy()
        rssi_matrix.data[is_sentinel] = 0
        rssi_matrix.eliminate_zeros()
        scans = replace(scans, rssi_matrix=rssi_matrix)
    is_invalid = find_invalid_rssi(rssi_matrix.data, None if reference is None else reference.rssi_matrix.data)
    is_invalid = is_invalid & np.isfinite(rssi_matrix.data)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        name = scans.transmitters[rssi_matrix.indices[index]]
        raise InputError(
            f"rssi_dbm of transmitter {name[:80]!r} is {rssi_matrix.data[index]:+g},"
            " which is not a received power in dBm; convert percentages and unsigned values to negative dBm,"
            " and omit transmitters that were not detected"
        )
    return scans
