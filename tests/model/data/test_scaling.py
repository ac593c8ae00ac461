import torch

from dermprep.model.data.scaling import Scaling


def test_padding_stays_out_of_percentile_stretch():
    image = torch.rand(2, 24, 32, generator=torch.Generator().manual_seed(0)) + 1
    statistics = ("gray", "intrinsic"), (0.5, 0.5), (0.2, 0.2)
    scaled = Scaling(*statistics, is_padded=True)(torch.nn.functional.pad(image, (0, 0, 4, 4)))
    assert torch.equal(scaled[:, 4:-4], Scaling(*statistics)(image))
