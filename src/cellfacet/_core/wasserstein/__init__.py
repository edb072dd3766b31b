"""Wasserstein geodesic PCA: how distributions on the line differ as wholes."""

from .cell_types import FEW_GENES
from .differential import find_differences
from .distributions import N_QUANTILES, Distributions, check_support, k_means, natural_support
from .drivers import Effects, Trends, find_drivers, find_markers, score_trends
from .estimator import Method, Settings, Solver, WassersteinPCA
from .genes import count_not_finite
from .groups import GroupFit, Groups, compare_methods, fit_groups, project_groups
from .model import EuclideanModel, Marginals, Model, Projection
from .scan import scan_genes
from .slicing import SLICINGS, LinearSlicing, LocalSlicing, Slicing
from .tables import is_unnamed

__all__ = [
    "FEW_GENES",
    "N_QUANTILES",
    "SLICINGS",
    "Distributions",
    "Effects",
    "EuclideanModel",
    "GroupFit",
    "Groups",
    "LinearSlicing",
    "LocalSlicing",
    "Marginals",
    "Method",
    "Model",
    "Projection",
    "Settings",
    "Slicing",
    "Solver",
    "Trends",
    "WassersteinPCA",
    "check_support",
    "compare_methods",
    "count_not_finite",
    "find_differences",
    "find_drivers",
    "find_markers",
    "fit_groups",
    "is_unnamed",
    "k_means",
    "natural_support",
    "project_groups",
    "scan_genes",
    "score_trends",
]
