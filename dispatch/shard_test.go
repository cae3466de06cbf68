package dispatch_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/testhost"
	"github.com/headrace/headrace/safetensors"
)

// box cuts one dimension at a time.
func (t tensor) box(b *safetensors.Box) string {
	for d := range b.Start {
		t.data = t.slice(&safetensors.Slice{Dim: d, Start: b.Start[d], Stop: b.Start[d] + b.Shape[d]})
		t.Shape = append(append([]int64{}, b.Shape[:d+1]...), t.Shape[d+1:]...)
	}
	return t.data
}

// chunk returns part i of n along a dimension of b.
func chunk(b *safetensors.Box, dim, i, n int) *safetensors.Box {
	part := safetensors.Box{Start: append([]int64{}, b.Start...), Shape: append([]int64{}, b.Shape...)}
	each := (b.Shape[dim] + int64(n) - 1) / int64(n)
	start := min(int64(i)*each, b.Shape[dim])
	part.Start[dim], part.Shape[dim] = b.Start[dim]+start, min(each, b.Shape[dim]-start)
	return &part
}

// A sharding gives a rank's box of a tensor.
type sharding func(t tensor, rank int) *safetensors.Box

func byRows(size int) sharding {
	return func(t tensor, rank int) *safetensors.Box { return chunk(t.Whole(), 0, rank, size) }
}

// A rank is one of a trainer's, with its own engine.
type rank struct {
	*dispatch.Publisher
	dispatch.Ranks
	engine *headrace.Engine
	live   []dispatch.LiveTensor
	opts   dispatch.PublishOptions
}

type trainer []*rank

func newTrainer(t testing.TB, size int, m model, boxOf sharding) (all trainer) {
	for number := range size {
		r := &rank{engine: listening(t)}
		all = append(all, r)
		r.Ranks = dispatch.Ranks{Rank: number, Size: size, Leader: all[0].engine.Addr(), Timeout: patience}
		for _, tensor := range m {
			box := boxOf(tensor, number)
			region, err := r.engine.Register([]byte("gap" + tensor.box(box)))
			check(t, err)
			r.live = append(r.live, dispatch.LiveTensor{Tensor: tensor.Tensor, Box: box, Region: region, Offset: 3})
		}
	}
	return all
}

// each makes a call at all ranks at once.
func (all trainer) each(call func(*rank) error) []error {
	errs := make([]error, len(all))
	var calls sync.WaitGroup
	for i, r := range all {
		calls.Go(func() { errs[i] = call(r) })
	}
	calls.Wait()
	return errs
}

func (all trainer) tryPublish(t testing.TB) []error {
	return all.each(func(r *rank) error {
		p, err := dispatch.PublishShards(t.Context(), r.engine, r.Ranks, r.live, r.opts)
		if r.Publisher = p; err == nil {
			t.Cleanup(func() { check(t, p.Close()) })
		}
		return err
	})
}

func (all trainer) publish(t testing.TB) trainer {
	t.Helper()
	check(t, errors.Join(all.tryPublish(t)...))
	return all
}

func (r *rank) update(ctx context.Context, m model, wait time.Duration) error {
	if _, err := r.BeginUpdate(ctx, wait); err != nil {
		return err
	}
	for i, tensor := range m {
		copy(r.live[i].Region.Bytes()[3:], tensor.box(r.live[i].Box))
	}
	_, err := r.Commit(ctx, dispatch.Update{})
	return err
}

func (c opened) wantBoxes(t testing.TB, m model, boxOf func(tensor) *safetensors.Box) {
	t.Helper()
	parts, boxes := make(model, len(m)), make([]*safetensors.Box, len(m))
	for i, whole := range m {
		boxes[i] = boxOf(whole)
		parts[i] = tensor{whole.Tensor, whole.box(boxes[i])}
	}
	r := c.request(t, parts)
	defer r.region.Close()
	for i := range r.reads {
		r.reads[i].Box = boxes[i]
	}
	_, err := c.Read(t.Context(), r.reads)
	check(t, err)
	r.wantFilled(t)
}

func (c opened) wantRandomBoxes(t testing.TB, m model, rounds int) {
	t.Helper()
	random := rand.New(rand.NewPCG(5, 6))
	for range rounds {
		c.wantBoxes(t, m, func(whole tensor) *safetensors.Box {
			b := whole.Whole()
			for d := range b.Shape {
				n := 1 + random.IntN(3)
				b = chunk(b, d, random.IntN(n), n)
			}
			return b
		})
	}
}

func smallModel(seed uint64) model {
	return model{newTensor(seed, "embed", "BF16", 31, 410), newTensor(seed+1, "few", "F32", 2, 3), newTensor(seed+2, "conv", "F32", 9, 5, 7, 3)}
}

func TestBoxesOfEverySource(t *testing.T) {
	t.Parallel()
	m := smallModel(1)
	forEachSource(t, m, func(t *testing.T, source string) { open(t, overTCP(t), source).wantRandomBoxes(t, m, 10) })
}

func TestAnyShardingIsReadWithAnyOther(t *testing.T) {
	t.Parallel()
	m := smallModel(1)
	for name, boxOf := range map[string]sharding{
		"rows":       byRows(4),
		"columns":    func(t tensor, rank int) *safetensors.Box { return chunk(t.Whole(), len(t.Shape)-1, rank, 4) },
		"grid":       func(t tensor, rank int) *safetensors.Box { return chunk(chunk(t.Whole(), 0, rank/2, 2), 1, rank%2, 2) },
		"replicated": func(t tensor, rank int) *safetensors.Box { return chunk(t.Whole(), 1, rank%2, 2) },
	} {
		t.Run(name, func(t *testing.T) {
			all := newTrainer(t, 4, m, boxOf).publish(t)
			want(t, "address", all[3].Address(), all[0].Address())
			for _, engine := range []*headrace.Engine{overTCP(t), newEngine(t, headrace.Config{})} {
				c := open(t, engine, all[3].Address())
				result := c.wantRead(t, m)
				want(t, "bytes fetched", result.FetchedBytes, result.Bytes)
				c.wantRandomBoxes(t, m, 5)
			}
		})
	}
}

func TestGPUShardsAreReadWithAnotherSharding(t *testing.T) {
	testhost.NeedGPU(t)
	m := smallModel(1)
	all := newTrainer(t, 3, m, func(t tensor, rank int) *safetensors.Box { return chunk(t.Whole(), 1, rank, 3) })
	for _, r := range all {
		r.move(t, onGPU)
	}
	c := open(t, newEngine(t, headrace.Config{}), all.publish(t)[0].Address())
	c.alloc = onGPU
	c.wantRandomBoxes(t, m, 5)
}

func (r *rank) move(t testing.TB, alloc func(*headrace.Engine, int64) (*headrace.Region, error)) {
	for i, live := range r.live {
		region, err := alloc(r.engine, live.Region.Size())
		check(t, err)
		_, err = region.WriteAt(live.Region.Bytes(), 0)
		check(t, err)
		r.live[i].Region = region
	}
}

func (r *rank) served() (bytes int64) {
	for _, traffic := range r.engine.Stats().Traffic {
		if traffic.Served {
			bytes += traffic.Bytes
		}
	}
	return bytes
}

func TestReadersAskOnlyHoldersAndSpreadOverCopies(t *testing.T) {
	t.Parallel()
	var m model
	for i := range 8 {
		m = append(m, newTensor(uint64(i), fmt.Sprint(i), "U8", 2, 10_000))
	}
	all := newTrainer(t, 4, m, func(t tensor, rank int) *safetensors.Box { return chunk(t.Whole(), 0, rank/2, 2) }).publish(t)
	open(t, overTCP(t), all[0].Address()).wantBoxes(t, m, func(t tensor) *safetensors.Box { return chunk(t.Whole(), 0, 1, 2) })
	eventually(t, "each copy gives half", func() bool { return all[2].served() >= 40_000 && all[3].served() >= 40_000 })
	want(t, "bytes from the other ranks", all[0].served()+all[1].served(), 0)
}

func TestManySmallShardsArePackedIntoTheirColumns(t *testing.T) {
	t.Parallel()
	var m model
	for i := range 520 {
		m = append(m, newTensor(uint64(i), fmt.Sprint(i), "U8", 3, 4))
	}
	all := newTrainer(t, 2, m, func(t tensor, rank int) *safetensors.Box { return chunk(t.Whole(), 1, rank, 2) }).publish(t)
	open(t, overTCP(t), all[0].Address()).wantRead(t, m)
}

func TestShardsThatDoNotFitFailEveryRank(t *testing.T) {
	t.Parallel()
	for words, spoil := range map[string]func(r *rank){
		`no rank has [4:6, 0:4] of tensor "w" of shape [6 4], which has shards at ranks 0, 1`: func(r *rank) { r.live = nil },
		`"w" has the shard [2:4, 0:4] at rank 1, which overlaps [3:5, 0:4] at rank 2`:         func(r *rank) { r.live[0].Box.Start[0] = 3 },
		`"w" is U8 [6 4] at rank 0 and U8 [7 4] at rank 2`:                                    func(r *rank) { r.live[0].Shape = []int64{7, 4} },
		`"w" is U8 [6 4] at rank 0 and I8 [6 4] at rank 2`:                                    func(r *rank) { r.live[0].DType = "I8" },
		"rank 0 commits version 1 and rank 2 version 9":                                       func(r *rank) { r.opts.Version = 9 },
	} {
		all := newTrainer(t, 3, model{newTensor(1, "w", "U8", 6, 4)}, byRows(3))
		spoil(all[2])
		for _, err := range all.tryPublish(t) {
			wantError(t, err, dispatch.ErrShards, words)
		}
	}
	all := newTrainer(t, 2, nil, nil)
	all[1].Size = 3
	for _, err := range all.tryPublish(t) {
		wantError(t, err, dispatch.ErrShards, "rank 0 counts 2 ranks, and rank 1")
	}
	all = newTrainer(t, 3, nil, nil)
	all[2].Rank = 1
	for _, err := range all.tryPublish(t) {
		wantError(t, err, dispatch.ErrShards, "are rank 1")
	}
}

func TestRanksThatNeverArriveAreNamed(t *testing.T) {
	t.Parallel()
	all := newTrainer(t, 3, nil, nil)
	all[0].Timeout, all[1].Timeout = 20*time.Millisecond, 20*time.Millisecond
	wantError(t, all[:1].tryPublish(t)[0], dispatch.ErrRankLate, "ranks 1, 2 did not commit version 1")
	wantError(t, all[1:2].tryPublish(t)[0], dispatch.ErrRankLate, "rank 0 at "+all[0].engine.Addr())
	all[2].Rank = 3
	wantError(t, all[2:].tryPublish(t)[0], nil, "no rank 3 of 3")
}

func TestAVersionAppearsOnceAllHaveCommitted(t *testing.T) {
	t.Parallel()
	next := smallModel(20)
	all := newTrainer(t, 3, smallModel(1), byRows(3)).publish(t)
	c := open(t, overTCP(t), all[0].Address())
	r := c.request(t, smallModel(1))

	// A rank that gives up on a commit is not counted, and may go on writing.
	cutOff, err := all[2].BeginUpdate(t.Context(), 0)
	check(t, err)
	want(t, "readers cut off", cutOff, 1)
	c.wantRefusal(t, r, dispatch.ErrChanged)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = all[2].Commit(ctx, dispatch.Update{})
	wantError(t, err, context.DeadlineExceeded)

	early := inBackground(t, func() error {
		return errors.Join(all[:2].each(func(r *rank) error { return r.update(t.Context(), next, 0) })...)
	})
	eventually(t, "a reader is told whom the others wait for", func() bool {
		err := c.Refresh(t.Context(), dispatch.Want{Exactly: 1})
		wantError(t, err, dispatch.ErrUnexpected)
		return strings.Contains(err.Error(), "waits for rank 2 to commit")
	})
	for i, tensor := range next {
		copy(all[2].live[i].Region.Bytes()[3:], tensor.box(all[2].live[i].Box))
	}
	version, err := all[2].Commit(t.Context(), dispatch.Update{Metadata: map[string]string{"step": "2"}})
	check(t, errors.Join(err, early(), c.Refresh(t.Context(), dispatch.Want{})))
	want(t, "version", fmt.Sprint(version, c.Metadata()), "2 map[step:2]")
	c.wantRead(t, next)
}

func TestShardedLoadsNeverMixVersions(t *testing.T) {
	t.Parallel()
	of := func(version int64) model {
		w := newTensor(0, "w", "U8", 3, 2000)
		w.data = string(bytes.Repeat([]byte{byte(version)}, len(w.data)))
		return model{w}
	}
	all := newTrainer(t, 3, of(1), byRows(3))
	for _, r := range all { // in the engine's memory, the race detector need not understand holds
		r.move(t, onHost)
	}
	all.publish(t)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	updated := inBackground(t, func() error {
		return errors.Join(all.each(func(r *rank) error {
			for version := int64(2); ; version++ {
				if err := r.update(ctx, of(version), time.Duration(version%2)*patience); err != nil {
					return err
				}
				time.Sleep(time.Duration((int(version)+r.Rank)%5) * 100 * time.Microsecond)
			}
		})...)
	})
	c := open(t, overTCP(t), all[0].Address())
	for loaded := 0; loaded < 20; {
		check(t, c.Refresh(t.Context(), dispatch.Want{AtLeast: c.Version().Number + 1, Wait: patience}))
		r := c.request(t, of(c.Version().Number))
		if _, err := c.Read(t.Context(), r.reads); !errors.Is(err, dispatch.ErrChanged) {
			check(t, err)
			r.wantFilled(t)
			loaded++
		}
	}
	stop()
	wantError(t, updated(), context.Canceled)
}

func TestALostRankIsNamedToAll(t *testing.T) {
	t.Parallel()
	m := smallModel(1)
	all := newTrainer(t, 4, m, byRows(4)).publish(t)
	c := open(t, overTCP(t), all[0].Address())
	committing := inBackground(t, func() error { return all[1].update(t.Context(), m, time.Hour) })
	check(t, all[2].engine.Close())
	words := "rank 2 at " + all[2].engine.Addr()
	wantError(t, committing(), dispatch.ErrRankLost, words)
	c.wantRefusal(t, c.request(t, m), dispatch.ErrRankLost, words)
	wantError(t, c.Refresh(t.Context(), dispatch.Want{AtLeast: 2, Wait: time.Hour}), dispatch.ErrRankLost, words)
	wantError(t, all[0].update(t.Context(), m, 0), dispatch.ErrRankLost, words)
	check(t, all[0].Close())
	wantError(t, all[3].update(t.Context(), m, 0), dispatch.ErrRankLost, words)
}

func TestARankThatIsLostDuringItsCheckIsNamed(t *testing.T) {
	t.Parallel()
	all, asked := newTrainer(t, 2, smallModel(1), byRows(2)), make(chan struct{})
	all[1].opts.Check = func(ctx context.Context) error {
		close(asked)
		<-ctx.Done()
		return nil
	}
	all.publish(t)
	reader := overTCP(t)
	opening := inBackground(t, func() error {
		_, err := tryOpen(t, reader, all[0].Address(), dispatch.OpenOptions{})
		return err
	})
	<-asked
	check(t, all[1].Close())
	wantError(t, opening(), dispatch.ErrRankLost, "rank 1 at "+all[1].engine.Addr())
}

func TestRanksPublishAgainAtTheSameAddress(t *testing.T) {
	t.Parallel()
	m := smallModel(1)
	all := newTrainer(t, 2, m, byRows(2)).publish(t)
	c := open(t, overTCP(t), all[0].Address())
	c.wantRead(t, m)
	check(t, all[1].Close())
	early := inBackground(t, func() error { return all[1:].tryPublish(t)[0] })
	check(t, all[0].Close())
	check(t, errors.Join(all[:1].tryPublish(t)[0], early(), c.Refresh(t.Context(), dispatch.Want{})))
	c.wantRead(t, m)
	check(t, all[0].Close())
	wantError(t, all[1].update(t.Context(), m, 0), dispatch.ErrRankLost, "rank 0 at")
}

func TestEveryRankVouchesForARead(t *testing.T) {
	t.Parallel()
	m := smallModel(1)
	all := newTrainer(t, 2, m, byRows(2))
	var moved, silent atomic.Bool
	all[1].opts.Check = func(ctx context.Context) error {
		if silent.Load() {
			<-ctx.Done()
		} else if moved.Load() {
			return fmt.Errorf("%w: it has moved", dispatch.ErrChanged)
		}
		return nil
	}
	c := open(t, overTCP(t), all.publish(t)[0].Address())
	c.wantRead(t, m)
	moved.Store(true)
	_, err := c.Read(t.Context(), c.request(t, m).reads)
	wantError(t, err, dispatch.ErrChanged, "rank 1: ", "it has moved")
	if !testing.Short() { // an overloaded machine could miss the timeout elsewhere
		silent.Store(true)
		_, err = tryOpen(t, overTCP(t), all[0].Address(), dispatch.OpenOptions{Timeout: 2 * time.Second})
		wantError(t, err, dispatch.ErrRankLate, "rank 1 at")
	}
}
