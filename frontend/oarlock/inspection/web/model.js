// The data that page.py gives, the tree of modules over it, and what is selected.
//
// A place is where an op came from: {layer, operation, file, line}. Everything else refers to
// places by number, and a selection is a set of those, so that all views agree on it.

async function readData() {
  const text = atob(document.getElementById("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

class Module {
  constructor(path, parent) {
    this.path = path;
    this.name = parent?.parent ? path.slice(parent.path.length + 1) : path;
    this.parent = parent;
    this.children = [];
    this.isOpen = !parent;
    // Its own and those of all the modules inside it.
    this.places = [];
    this.nodes = [];
    this.steps = [];
  }

  /** Itself, and then the modules around it. */
  *lineage() {
    for (let module = this; module; module = module.parent) yield module;
  }
}

class Model {
  constructor(data) {
    this.data = data;
    this.root = new Module("", null);
    this.modules = new Map([["", this.root]]);
    this.listeners = [];
    this.colouring = "precision";
    this.seconds = total(data.steps, (step) => step.seconds);

    const gather = (place, key, item) => {
      for (const module of this.moduleOf(place).lineage()) module[key].push(item);
    };
    data.places.forEach((_, place) => gather(place, "places", place));
    for (const node of data.graph) gather(node.place, "nodes", node);
    for (const step of data.steps) gather(step.places[0], "steps", step);
    this.select([], "");
  }

  moduleOf(place) {
    return this.moduleAt(this.data.places[place].layer);
  }

  moduleAt(path) {
    if (!this.modules.has(path)) {
      const parent = this.moduleAt(path.slice(0, Math.max(path.lastIndexOf("."), 0)));
      this.modules.set(path, new Module(path, parent));
      parent.children.push(this.modules.get(path));
    }
    return this.modules.get(path);
  }

  describe(place) {
    const { layer, operation } = this.data.places[place];
    return [operation, layer].filter(Boolean).join(" in ") || "no place in the model";
  }

  /** `origin` is the view that the user has clicked in, which should not scroll. */
  select(places, title, { module = null, steps = null, kernel = null, origin = null } = {}) {
    const chosen = new Set(places);
    steps ??= this.data.steps.filter((step) => step.places.some((place) => chosen.has(place)));
    // The heaviest first.
    steps = steps.toSorted((a, b) => b.flops + b.bytes - (a.flops + a.bytes));
    const kernels = new Set(kernel ? [kernel] : steps.map((step) => step.name));
    const home = module ?? (places.length ? this.moduleOf(places[0]) : null);
    this.selection = { title, places: chosen, steps: new Set(steps), kernels, module, home, origin };
    if (origin !== "graph") for (const outer of home?.parent?.lineage() ?? []) outer.isOpen = true;
    this.announce();
  }

  selectModule(module, origin) {
    this.select(module.places, module.path, { module, origin });
  }

  selectPlaces(places, origin) {
    this.select(places, this.describe(places[0]), { origin });
  }

  selectSteps(steps, title, origin) {
    this.select(unique(steps.flatMap((step) => step.places)), title, { steps, origin });
  }

  selectKernel(name, origin) {
    const steps = this.data.steps.filter((step) => step.name === name);
    // One that only generating or binding launches has no steps in the plain call.
    this.select(unique(steps.flatMap((step) => step.places)), name, { steps, kernel: name, origin });
  }

  toggle(module, origin) {
    module.isOpen = !module.isOpen;
    this.selectModule(module, origin);
  }

  announce() {
    for (const listener of this.listeners) listener();
  }
}
