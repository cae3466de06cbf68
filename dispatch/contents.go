package dispatch

import (
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/live"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/safetensors"
)

// contents are the tensors of one version. They do not change once they are made.
type contents struct {
	version  Version
	metadata map[string]string
	tensors  []safetensors.Tensor
	byName   map[string]int
	// Files have a place for each tensor, and a publisher has a listing of them.
	places  []place
	listing *live.Listing
	// favourite is the rank that this reader takes of several that are equally idle.
	favourite int
}

// A place is an offset in a part of a source: an entry of its listing.
type place struct {
	part   int32
	offset int64
}

func newContents() *contents {
	return &contents{metadata: map[string]string{}, byName: map[string]int{}}
}

// add reports false if there is a tensor of that name.
func (c *contents) add(t safetensors.Tensor, at place) bool {
	if _, found := c.byName[t.Name]; found {
		return false
	}
	c.byName[t.Name] = len(c.tensors)
	c.tensors, c.places = append(c.tensors, t), append(c.places, at)
	return true
}

func (c *contents) shards(tensor int) []live.Shard {
	if c.listing != nil {
		return c.listing.Tensors[tensor].Shards
	}
	return []live.Shard{{Copies: []live.Place{{Export: c.places[tensor].part, Offset: c.places[tensor].offset}}}}
}

// headerBudget bounds the headers that are in memory together, but for one.
const headerBudget = 64 << 20

// A surveyor finds the checkpoint in a tree, and reads its headers.
type surveyor struct {
	engine  *headrace.Engine
	listing *manifest.Listing
	read    func(*load) error
	byPath  map[string]int32
}

// survey takes the index of the given name, or chooses a checkpoint.
func (s surveyor) survey(source Source, index string) (*contents, error) {
	found, err := s.find(index)
	if err != nil {
		return nil, fmt.Errorf("load %q: %w", source, err)
	}
	return found, nil
}

func (s surveyor) find(index string) (_ *contents, err error) {
	s.byPath = map[string]int32{}
	for i, entry := range s.listing.Entries {
		if !entry.IsDir {
			s.byPath[s.listing.Path(int32(i))] = int32(i)
		}
	}
	paths := slices.Collect(maps.Keys(s.byPath))
	if index != "" {
		paths = []string{index}
	} else if !s.listing.Single {
		if paths, err = safetensors.Choose(paths); err != nil {
			return nil, err
		}
	}
	if !safetensors.IsIndex(paths[0]) {
		return s.readShards(paths, nil)
	}
	holders, err := s.readIndex(paths[0])
	if err != nil {
		return nil, err
	}
	found, err := s.readShards(holders.Files(), holders)
	if err != nil {
		return nil, err
	}
	for name, holder := range holders {
		if _, ok := found.byName[name]; !ok {
			return nil, fmt.Errorf("%w: %q puts tensor %q in %q, which lacks it", safetensors.ErrFormat, paths[0], name, holder)
		}
	}
	return found, nil
}

// starts returns pieces for up to the first length bytes of files.
func (s surveyor) starts(paths []string, length int64) ([]piece, error) {
	pieces := make([]piece, len(paths))
	for i, name := range paths {
		entry, ok := s.byPath[name]
		if !ok {
			return nil, fmt.Errorf("the checkpoint's file %q is missing or filtered out: %w", name, fs.ErrNotExist)
		}
		pieces[i] = piece{part: entry, runs: safetensors.Run(0, min(length, s.listing.Entries[entry].Size))}
	}
	return pieces, nil
}

// fetch reads pieces that have no destination yet, all in one load.
func (s surveyor) fetch(pieces []piece) ([][]byte, error) {
	l := &load{engine: s.engine}
	for _, p := range pieces {
		l.bytes += p.runs.Size()
	}
	buffer := make([]byte, l.bytes)
	region, err := s.engine.Register(buffer)
	if err != nil {
		return nil, err
	}
	defer region.Close()
	texts, used := make([][]byte, len(pieces)), int64(0)
	for i, p := range pieces {
		p.region, p.offset, texts[i] = region, used, buffer[used:][:p.runs.Size()]
		if used += p.runs.Size(); p.runs.Size() > 0 {
			l.pieces = append(l.pieces, p)
		}
	}
	return texts, s.read(l)
}

// readIndex returns an index whose paths start at the top of the tree.
func (s surveyor) readIndex(name string) (safetensors.Index, error) {
	pieces, err := s.starts([]string{name}, safetensors.MaxHeader+1)
	if err != nil {
		return nil, err
	} else if pieces[0].runs.Size() > safetensors.MaxHeader {
		return nil, fmt.Errorf("%q: %w: it is over the limit of %d bytes", name, safetensors.ErrFormat, safetensors.MaxHeader)
	}
	texts, err := s.fetch(pieces)
	if err != nil {
		return nil, err
	}
	index, err := safetensors.ParseIndex(texts[0])
	if err != nil {
		return nil, fmt.Errorf("%q: %w", name, err)
	}
	for tensor, file := range index {
		index[tensor] = path.Join(path.Dir(name), file)
	}
	return index, nil
}

// readShards takes a tensor that holders names only from that file.
func (s surveyor) readShards(paths []string, holders safetensors.Index) (*contents, error) {
	pieces, err := s.starts(paths, safetensors.PrefixSize)
	if err != nil {
		return nil, err
	}
	prefixes, err := s.fetch(pieces)
	if err != nil {
		return nil, err
	}
	for i := range pieces {
		length, err := safetensors.HeaderLength(prefixes[i], s.listing.Entries[pieces[i].part].Size)
		if err != nil {
			return nil, fmt.Errorf("%q: %w", paths[i], err)
		}
		pieces[i].runs = safetensors.Run(safetensors.PrefixSize, length)
	}
	found := newContents()
	for len(pieces) > 0 {
		count := 0
		for size := int64(0); count < len(pieces) && size < headerBudget; count++ {
			size += pieces[count].runs.Size()
		}
		texts, err := s.fetch(pieces[:count])
		if err != nil {
			return nil, err
		}
		for i, text := range texts {
			if err := s.addShard(found, pieces[i].part, text, holders); err != nil {
				return nil, err
			}
		}
		pieces = pieces[count:]
	}
	return found, nil
}

func (s surveyor) addShard(found *contents, entry int32, text []byte, holders safetensors.Index) error {
	name := s.listing.Path(entry)
	header, err := safetensors.ParseHeader(text, s.listing.Entries[entry].Size)
	if err != nil {
		return fmt.Errorf("%q: %w", name, err)
	}
	for key, value := range header.Metadata {
		if _, ok := found.metadata[key]; !ok {
			found.metadata[key] = value
		}
	}
	for _, e := range header.Entries {
		if holder, listed := holders[e.Name]; (!listed || holder == name) && !found.add(e.Tensor, place{entry, e.Begin}) {
			other := s.listing.Path(found.places[found.byName[e.Name]].part)
			return fmt.Errorf("%w: tensor %q is in both %q and %q", safetensors.ErrFormat, e.Name, other, name)
		}
	}
	return nil
}
