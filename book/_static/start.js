// Filters the start page's list of chapters.
(() => {
  const form = document.getElementById("chapter-filter");
  const list = form.parentElement;
  const results = document.getElementById("chapter-results");
  const chapters = [...list.querySelectorAll(".part li")].map((item) => {
    const [symptoms, affects, handled] = ["symptoms", "affects", "handled"].map((name) => item.dataset[name].split("|"));
    return { item, symptoms, affects, handled, part: item.closest(".part").querySelector("[role=heading]").textContent.trim() };
  });

  function group(name, title, members) {
    if (!members.length) return [];
    const heading = Object.assign(document.createElement("div"), { role: "heading", ariaLevel: "3" });
    heading.append(Object.assign(document.createElement("p"), { textContent: title }));
    const items = document.createElement("ul");
    for (const { item, part } of members) items.appendChild(item.cloneNode(true)).firstElementChild.dataset.note = part;
    const whole = Object.assign(document.createElement("div"), { className: name });
    whole.append(heading, items);
    return [whole];
  }

  function update() {
    const [symptom, tool] = [form.elements.symptom.value, form.elements.tool.value];
    const isFiltered = Boolean(symptom || tool);
    const showing = chapters.filter((each) => !symptom || each.symptoms.includes(symptom));
    // A chapter's own subject is the first of its tools, and its main symptom the first of those.
    const found = showing
      .filter((each) => !tool || each.affects.includes(tool))
      .sort((a, b) => (b.affects[0] === tool) - (a.affects[0] === tool));
    const leads = (each) => (symptom ? each.symptoms[0] === symptom : each.symptoms[0] !== "");
    const handled = showing.filter((each) => tool && each.handled.includes(tool));
    const groups = [
      ...group("leading", symptom ? "This is the main symptom" : `Can happen with ${tool}`, found.filter(leads)),
      ...group("following", symptom ? "Can also show this way" : "Background", found.filter((each) => !leads(each))),
      ...group("handled", `${tool} handles these by default`, handled),
    ];
    results.replaceChildren(...(isFiltered ? groups : []));
    list.classList.toggle("is-filtered", isFiltered);
    const count = found.length
      ? `${isFiltered ? `${found.length} of ` : ""}${chapters.length} chapters`
      : "No chapter has both. Set one of them to Any";
    const others = handled.length ? `. ${tool} handles ${handled.length === 1 ? "1 other" : `${handled.length} others`}, listed last.` : "";
    form.querySelector("[role=status]").textContent = count + others;
  }

  // The choice is kept in the address, for Back and for sharing.
  form.addEventListener("change", () => {
    const chosen = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    history.replaceState(history.state, "", `${location.pathname}${chosen.size ? `?${chosen}` : ""}#all-chapters`);
    update();
  });

  function restore() {
    for (const [name, value] of new URLSearchParams(location.search)) {
      if (name === "symptom" || name === "tool") form.elements[name].value = value;
    }
    const linked = [...form.querySelectorAll("label[id]")].find((label) => `#${label.id}` === location.hash);
    if (linked) linked.control.checked = true;
    update();
  }

  addEventListener("hashchange", restore);
  addEventListener("pageshow", restore);
  restore();
})();
