"""A node fits one mixture, answers the server with it, and scores the fused one."""

from flwr.app import Context
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from mixture.task import load_data
from torch_spahm import mixtures
from torch_spahm.strategies import Shared, client_app


def train(context: Context, shared: Shared) -> mixtures.MixtureClient:
    x, _ = load_data(context, "train")
    if "atoms" in shared:  # refinement reads the rows alone, so there is no need to fit again
        return mixtures.MixtureClient(mixtures.FusedMixture.from_arrays(shared).model, x)
    count = int(context.run_config["num-components"])
    models = {
        "dirichlet-process": mixtures.DirichletProcessMixture(random_state=0),
        "kmeans": KMeans(count, n_init=10, random_state=0),
        "gaussian": GaussianMixture(count, n_init=3, random_state=0),
    }
    if (name := context.run_config["model"]) not in models:
        raise ValueError(f"Expected model to be one of {', '.join(models)}; got {name!r}.")
    return mixtures.MixtureClient(models[name].fit(x), x)


def evaluate(context: Context, shared: Shared) -> dict[str, float]:
    x, blobs = load_data(context, "test")
    model = mixtures.FusedMixture.from_arrays(shared).model
    if blobs is None:  # k-means scores a total, and a Gaussian mixture a mean
        score = model.score(x) / (len(x) if isinstance(model, KMeans) else 1)
        return {"score": score, "num-examples": len(x)}
    return {"ari": adjusted_rand_score(blobs, model.predict(x)), "num-examples": len(x)}


app = client_app(train, evaluate)
