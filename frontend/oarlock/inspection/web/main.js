// Puts the views in their tabs. Only the one in sight follows the selection.

function showModel(data) {
  const model = new Model(data);
  const colours = new Colours(model);
  const sidebar = [new Tree(model, colours), new Details(model)];
  const views = new Map([
    ["Graph", new GraphView(model, colours)],
    ["Stages", new StagesView(model)],
    ["Arena", new ArenaView(model)],
    ...(data.pipeline?.positions ? [["Schedule", new ScheduleView(model)]] : []),
    ["Roofline", new RooflineView(model)],
    ["Remarks", new RemarksView(model)],
  ]);
  let current;
  const open = (name) => {
    current = views.get(name);
    for (const view of views.values()) {
      view.element.hidden = view !== current;
      view.tab.setAttribute("aria-selected", view === current);
    }
    current.update(true);
  };
  for (const [name, view] of views) {
    view.tab = button(name, () => open(name), { role: "tab", id: `${name.toLowerCase()}-tab` });
    fill(view.element, { id: name.toLowerCase(), class: "view", role: "tabpanel" }, []);
  }

  document.title = `${data.name} · Oarlock`;
  const place = (id, children) => document.getElementById(id).replaceChildren(...children);
  place("name", [data.name]);
  place("facts", data.facts.map((fact) => html("li", {}, fact)));
  place("tabs", [...views.values()].map((view) => view.tab));
  place("views", [...views.values()].map((view) => view.element));

  model.listeners.push(() => [...sidebar, current].forEach((view) => view.update()));
  addEventListener("resize", () => current.update());
  addEventListener("mousemove", followWithTooltip);
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") model.select([], "");
    if (event.key === "/" && event.target.id !== "search") {
      event.preventDefault();
      document.getElementById("search").focus();
    }
  });
  for (const view of sidebar) view.update();
  open("Graph");
  document.body.dataset.state = "ready";
}

readData().then(showModel).catch((error) => {
  const notice = html("p", { class: "notice" }, `This browser cannot show the page: ${error}`);
  document.getElementById("views").replaceChildren(notice);
  document.body.dataset.state = "failed";
  throw error;
});
