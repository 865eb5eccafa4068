// The client side of scene.py.

const STYLE = "position:absolute;transform:translate(-50%,-50%);white-space:nowrap;" +
  "pointer-events:none;user-select:none;text-shadow:0 0 3px white,0 0 3px white;"

function makeActor(layer) {
  const {Common, Rendering} = window.vtk
  const array = (values) => Common.Core.vtkDataArray.newInstance({values, numberOfComponents: 3})
  const data = Common.DataModel.vtkPolyData.newInstance()
  const mapper = Rendering.Core.vtkMapper.newInstance()
  const actor = Rendering.Core.vtkActor.newInstance()
  const property = actor.getProperty()
  data.getPoints().setData(new Float32Array(layer.points), 3)
  if (layer.kind === "points") {
    const count = data.getNumberOfPoints()
    data.getVerts().setData(new Uint32Array(count + 1).map((_, k) => k ? k - 1 : count))
    data.getPointData().setScalars(array(new Uint8Array(layer.colors)))
    property.set({pointSize: layer.size * window.devicePixelRatio, lighting: false})
  } else if (layer.kind === "lines") {
    data.getLines().setData(new Uint32Array(layer.cells))
    property.set({lineWidth: layer.size * window.devicePixelRatio, lighting: false})
  } else {
    data.getPolys().setData(new Uint32Array(layer.cells))
    data.getPointData().setNormals(array(new Float32Array(layer.normals)))
    property.set({opacity: layer.opacity, ambient: 0.4, diffuse: 0.65})
  }
  if (layer.color) {
    property.setColor(...layer.color.map((byte) => byte / 255))
  }
  mapper.setInputData(data)
  actor.setMapper(mapper)
  return actor
}

// Each axis is labelled on an edge of the box's silhouette: x and y lowest, z leftmost.
function placeLabels(axes, project, overlay) {
  const centre = project([0, 0, 0])
  overlay.replaceChildren(...axes.flatMap((axis, k) => {
    const projectEdge = (signs, at) => project(axes.map(
      ({half}, j) => half * (j === k ? at : signs[j < k ? j : j - 1])))
    const score = (signs) => k === 2 ? -projectEdge(signs, 0)[0] : projectEdge(signs, 0)[1]
    const edge = [[-1, -1], [-1, 1], [1, -1], [1, 1]].sort((a, b) => score(b) - score(a))[0]
    const [from, to, middle] = [-1, 1, 0].map((at) => projectEdge(edge, at))
    const length = Math.hypot(to[0] - from[0], to[1] - from[1])
    if (length < 30) {
      return []
    }
    let out = [(to[1] - from[1]) / length, (from[0] - to[0]) / length]
    if (out[0] * (middle[0] - centre[0]) + out[1] * (middle[1] - centre[1]) < 0) {
      out = out.map((part) => -part)
    }
    return [[axis.ends[0], -0.88], [axis.title, 0], [axis.ends[1], 0.88]].map(([text, at]) => {
      const label = document.createElement("span")
      const [x, y] = projectEdge(edge, at)
      const gap = 8 + Math.abs(out[0]) * 3.4 * text.length + Math.abs(out[1]) * (at ? 4 : 9)
      label.textContent = text
      label.style.cssText = `${STYLE}left:${x + gap * out[0]}px;top:${y + gap * out[1]}px;` +
        (at ? "font-size:11px;color:#5b6772" : "font-size:13px;color:#26303a")
      return label
    })
  }))
}

function initializeScene(model, frame) {
  const {Interaction, Rendering} = window.vtk
  const renderer = Rendering.Core.vtkRenderer.newInstance({background: [1, 1, 1]})
  const view = Rendering.OpenGL.vtkRenderWindow.newInstance()
  const renderWindow = Rendering.Core.vtkRenderWindow.newInstance()
  const interactor = Rendering.Core.vtkRenderWindowInteractor.newInstance()
  const camera = renderer.getActiveCamera()
  const overlay = document.createElement("div")
  renderWindow.addRenderer(renderer)
  renderWindow.addView(view)
  view.setContainer(frame)
  frame.append(overlay)
  interactor.setView(view)
  interactor.setInteractorStyle(Interaction.Style.vtkInteractorStyleTrackballCamera.newInstance())
  interactor.initialize()
  interactor.bindEvents(frame)

  let isRotated = false
  const updateLabels = () => placeLabels(model.content.axes ?? [], (position) => {
    const aspect = frame.clientWidth / frame.clientHeight
    const [x, y] = renderer.worldToNormalizedDisplay(...position, aspect)
    return [x * frame.clientWidth, (1 - y) * frame.clientHeight]
  }, overlay)
  const renderScene = () => {
    const [width, height] = [frame.clientWidth, frame.clientHeight]
    if (!width || !height || !model.content.axes) {
      return
    }
    view.setSize(...[width, height].map((side) => Math.round(side * window.devicePixelRatio)))
    if (!isRotated) {
      const [a, b, c] = model.content.axes.map(({half}) => half)
      const wide = (Math.hypot(a, b) * height) / (width - 70)
      const distance = 4.6 * Math.max(0.8 * c + 0.52 * Math.hypot(a, b), 0.9 * wide)
      camera.setPosition(...[0.42, -0.81, 0.41].map((part) => part * distance))
      camera.setFocalPoint(0, 0, -0.06)
      camera.setViewUp(0, 0, 1)
    }
    renderer.resetCameraClippingRange()
    renderWindow.render()
    updateLabels()
  }
  const updateActors = () => {
    for (const actor of renderer.getActors()) {
      renderer.removeActor(actor)
    }
    const actors = (model.content.layers ?? []).map(makeActor)
    actors.forEach((actor) => renderer.addActor(actor))
    renderScene()
    frame.dataset.vertices = actors.map((a) => a.getMapper().getInputData().getNumberOfPoints())
  }
  interactor.onStartAnimation(() => { isRotated = true })
  interactor.onAnimation(updateLabels)
  interactor.onEndAnimation(updateLabels)
  frame.addEventListener("dblclick", () => { isRotated = false; renderScene() })
  const observer = new ResizeObserver(renderScene)
  observer.observe(frame)
  model.on("content", updateActors)
  model.on("remove", () => { observer.disconnect(); interactor.unbindEvents(); view.delete() })
  updateActors()
}

export function render({model}) {
  const frame = document.createElement("div")
  frame.className = "frame"
  frame.style.cssText = "position:relative;width:100%;height:100%;overflow:hidden"
  if (window.WebGL2RenderingContext && document.createElement("canvas").getContext("webgl2")) {
    window.lvdaskLibrary ??= {}
    const shared = window.lvdaskLibrary
    shared.loaded ??= new Promise((resolve) => { shared.resolve = resolve })
    if (model.library && !window.vtk) {
      new Function("define", model.library)()  // hidden from require.js, it sets window.vtk
    }
    if (window.vtk) {
      shared.resolve()
    }
    shared.loaded.then(() => initializeScene(model, frame))
  } else {
    frame.textContent = "This browser has no WebGL, so there is no 3-D view. All others work."
    frame.style.cssText += ";display:grid;place-items:center;color:#5b6772"
  }
  return frame
}
