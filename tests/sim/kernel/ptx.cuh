// Models of common/ptx.cuh.
#pragma once
