// Saves a notebook. From file://, a browser ignores `download` and may not fetch, so the notebook comes in scripts.
(() => {
  const site = new URL("..", document.currentScript.src);

  const load = (src) =>
    new Promise((resolve, reject) => {
      const script = Object.assign(document.createElement("script"), { src, onerror: reject });
      script.onload = () => resolve(script.filePart);
      document.head.append(script);
    });

  // A book that was built without its address learns it here. See tools/links.py.
  function linkToThisSite(notebook) {
    const replace = (pattern, replacement) => {
      for (const cell of notebook.cells.filter((each) => each.cell_type === "markdown")) {
        cell.source = cell.source.map((line) => line.replace(pattern, replacement));
      }
    };
    if (site.protocol === "file:") {
      // Jupyter may not open such a link, so the reader gets the address to paste.
      replace(/^Whole page: `(.*)`/, (_, page) => `Whole page, to paste into your browser: \`${site}${page}\``);
    } else {
      replace(/\]\(#page-[\w-]+ "([^"]+)"\)/g, (_, page) => `](<${site}${page}>)`);
      notebook.cells = notebook.cells.filter((cell) => cell.id !== "linked-pages");
    }
  }

  addEventListener("click", async (event) => {
    const link = event.target.closest?.("a[data-parts]");
    if (!link) return;
    event.preventDefault();
    try {
      const [notebook, setup] = await Promise.all(link.dataset.parts.split(" ").map(load));
      if (setup) notebook.cells.find((cell) => cell.id === "setup").source = setup;
      linkToThisSite(notebook);
      const file = new Blob([JSON.stringify(notebook, null, 1), "\n"], { type: "application/x-ipynb+json" });
      const download = link.pathname.split("/").pop();
      Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download }).click();
    } catch {
      location.href = link.href;
    }
  });
})();
