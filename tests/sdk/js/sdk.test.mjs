// A tour of the stock JavaScript SDK. ../test_javascript.py and ../test_domain.py run it.

import assert from 'node:assert/strict'
import { test } from 'node:test'

import { AuthenticationError, CommandExitError, NotFoundError, Sandbox, Secret, Volume } from 'e2b'

// Without this the SDK would go to the hosted service.
assert.match(process.env.E2B_DOMAIN ?? '', /^localhost$|\.test$/)

const options = { timeoutMs: 3_600_000, requestTimeoutMs: 300_000 }

test('a wrong key is refused', async () => {
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${'0'.repeat(40)}` }), AuthenticationError)
})

test('commands stream their output, take input and report failure', async () => {
  const sandbox = await Sandbox.create({ ...options, envs: { A: 'a' } })
  await assert.rejects(sandbox.commands.run('echo $A; echo B >&2; exit 3'), (error) => {
    assert.ok(error instanceof CommandExitError)
    assert.deepEqual([error.stdout, error.stderr, error.exitCode], ['a\n', 'B\n', 3])
    return true
  })

  const echoed = Promise.withResolvers()
  const cat = await sandbox.commands.run('cat', {
    background: true,
    stdin: true,
    onStdout: echoed.resolve,
  })
  await sandbox.commands.sendStdin(cat.pid, 'x')
  assert.equal(await echoed.promise, 'x')
  assert.equal(await cat.kill(), true)
})

test('a terminal has the size that was asked for', async () => {
  const sandbox = await Sandbox.create(options)
  const output = []
  const onData = (data) => void output.push(data)
  const terminal = await sandbox.pty.create({ rows: 31, cols: 97, onData })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(Buffer.concat(output).toString(), /31 97/)
})

test('files are written, watched, listed and fetched by a signed URL', async () => {
  const sandbox = await Sandbox.create(options)
  await sandbox.files.makeDir('folder')
  const event = Promise.withResolvers()
  const watch = await sandbox.files.watchDir('folder', event.resolve)
  const bytes = Uint8Array.from({ length: 1 << 20 }, (_, index) => index % 251)
  await sandbox.files.write([{ path: 'folder/a é', data: bytes.buffer }])
  assert.equal((await event.promise).name, 'a é')
  await watch.stop()

  const [entry] = await sandbox.files.list('folder')
  assert.deepEqual([entry.name, entry.size], ['a é', bytes.length])
  const reply = await fetch(await sandbox.downloadUrl(entry.path))
  assert.equal(Buffer.compare(await reply.bytes(), bytes), 0)
  await assert.rejects(sandbox.files.read('missing'), NotFoundError)
})

test('a process lives on through fork, pause and snapshot', async () => {
  const metadata = { 'k y': 'a&b=c' }
  const parent = await Sandbox.create({ ...options, metadata })
  const found = await Sandbox.list({ query: { metadata } }).nextItems()
  assert.deepEqual(found.map((info) => info.sandboxId), [parent.sandboxId])
  const sleeper = await parent.commands.run('sleep infinity', { background: true, timeoutMs: 0 })
  await sleeper.disconnect()

  const children = await parent.fork({ ...options, count: 2 })
  assert.equal(await children[0].pause(), true)
  assert.equal(await children[0].isRunning(), false)
  const resumed = await Sandbox.connect(children[0].sandboxId, options)
  const { snapshotId } = await parent.createSnapshot()
  assert.equal(await parent.kill(), true)
  const restored = await Sandbox.create(snapshotId, options)

  for (const sandbox of [resumed, children[1], restored]) {
    assert.deepEqual((await sandbox.commands.list()).map(({ pid }) => pid), [sleeper.pid])
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
})

test('a secret is made, rotated, listed and destroyed', async () => {
  const made = await Secret.create('From-JS', 'one', { metadata: { a: 'b' } })
  assert.equal((await Secret.update('from-js', 'two')).version, 2)
  const listed = (await Secret.list().nextItems()).find((it) => it.secretId === made.secretId)
  assert.deepEqual([listed.name, listed.metadata], ['from-js', { a: 'b' }])
  assert.deepEqual([await Secret.destroy(made.secretId), await Secret.exists('from-js')], [true, false])
})

test('a volume is written, read and mounted', async () => {
  const volume = await Volume.create(`from-js-${process.pid}`)
  await volume.writeFile('/in/question', 'six times seven', { force: true })
  const sandbox = await Sandbox.create({ ...options, volumeMounts: { '/data': volume } })
  await sandbox.commands.run('wc -c </data/in/question >/data/in/answer')
  assert.equal(await volume.readFile('/in/answer'), '15\n')
  assert.deepEqual((await volume.list('/in')).map(({ name }) => name), ['answer', 'question'])
  assert.equal(await Volume.destroy(volume.volumeId), true)
})
