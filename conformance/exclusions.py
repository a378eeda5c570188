"""The cases whose values are not compared with eager's. Their shapes and types still are."""

RANDOM = (
    "Random output: it follows the seed, but is not eager's numbers. Samples that draw none are compared."
)
UNINITIALISED = "Uninitialised output."

EXCLUSIONS = {
    RANDOM: (
        *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "uniform"),
        *("normal", "normal.in_place", "normal.number_mean"),
        *("rand_like", "randint", "randint_like", "randn", "randn_like"),
        *(
            f"nn.functional.{name}"
            for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "rrelu")
        ),
        "nn.functional.feature_alpha_dropout.with_train",
        *(f"nn.functional.fractional_max_pool{dims}d" for dims in (2, 3)),
        *("nn.functional.scaled_dot_product_attention", "nn.functional.multi_head_attention_forward"),
        *("RReLU", "RReLU_no_batch_dim", "RReLU_with_up_down", "RReLU_with_up_down_scalar"),
        *("svd_lowrank", "pca_lowrank"),
    ),
    UNINITIALISED: (
        "empty",
        "empty_like",
        "empty_permuted",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
    ),
}


def reason_for(name: str) -> str | None:
    return next((reason for reason, names in EXCLUSIONS.items() if name in names), None)
