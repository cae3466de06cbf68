package safetensors

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// FileSuffix ends the name of a file of tensors.
const FileSuffix = ".safetensors"

// An Index says which file holds each tensor of a sharded checkpoint. The paths
// start at the index's directory, and stay below it.
type Index map[string]string

// ParseIndex reads the weight_map of a model.safetensors.index.json.
func ParseIndex(text []byte) (Index, error) {
	var index Index
	w := newWalker(text)
	w.object(func(key string) {
		if key != "weight_map" {
			w.skip()
			return
		}
		w.once(key, index != nil)
		index = w.texts()
	})
	if w.err != nil {
		return nil, malformed("the index: %w", w.err)
	} else if index == nil {
		return nil, malformed("the index has no weight_map")
	}
	for name, file := range index {
		if index[name] = path.Clean(file); !fs.ValidPath(index[name]) || index[name] == "." {
			return nil, malformed("the index puts tensor %.200q in %.200q, which is not a file below its directory", name, file)
		}
	}
	return index, nil
}

// Files returns the paths that the index names, sorted and each once.
func (x Index) Files() []string { return slices.Compact(slices.Sorted(maps.Values(x))) }

// usualNames are those that transformers, diffusers and peft look for, in their order.
var usualNames = []string{"model", "diffusion_pytorch_model", "adapter_model"}

var shardPattern = regexp.MustCompile(`^(.*)-(\d+)-of-(\d+)(.*)\.safetensors$`)

// Choose finds the checkpoint among the paths of a tree's files. It returns one
// index, one file, or all the numbered shards of a checkpoint without an index.
// It looks below the top only if the top has none. Of several it takes the one
// with a usual name, or fails and names them.
func Choose(paths []string) ([]string, error) {
	found := slices.DeleteFunc(slices.Sorted(slices.Values(paths)), func(p string) bool {
		return !IsIndex(p) && !strings.HasSuffix(p, FileSuffix) || strings.HasPrefix(p, ".") || strings.Contains(p, "/.")
	})
	if len(found) == 0 {
		return nil, fmt.Errorf("it has no *%s file: %w", FileSuffix, fs.ErrNotExist)
	}
	if top := slices.DeleteFunc(slices.Clone(found), func(p string) bool { return strings.Contains(p, "/") }); len(top) > 0 {
		found = top
	}
	choices := group(found)
	names := slices.Sorted(maps.Keys(choices))
	if len(names) == 1 {
		return whole(choices[names[0]])
	}
	if dir := path.Dir(names[0]); !slices.ContainsFunc(names, func(name string) bool { return path.Dir(name) != dir }) {
		for _, usual := range usualNames {
			if files, ok := choices[path.Join(dir, usual)]; ok {
				return whole(files)
			}
		}
	}
	const most = 10
	var shown []string
	for _, name := range names[:min(len(names), most)] {
		shown = append(shown, strconv.Quote(choices[name][0]))
	}
	if len(names) > most {
		shown = append(shown, "...")
	}
	return nil, fmt.Errorf("%w; name one of these %d: %s", ErrAmbiguous, len(names), strings.Join(shown, ", "))
}

// ErrAmbiguous means that Choose found several checkpoints, and no reason to prefer one.
var ErrAmbiguous = errors.New("it holds several checkpoints")

// indexPattern allows for a variant, as in model.safetensors.index.fp16.json.
var indexPattern = regexp.MustCompile(`^(.*)\.safetensors\.index(\.[^./]+)?\.json$`)

// IsIndex reports whether a file is named as an index is.
func IsIndex(name string) bool {
	return strings.HasSuffix(name, ".json") && indexPattern.MatchString(name)
}

// group gathers files into checkpoints, by their names without shard numbers and
// suffixes. As in transformers, a single file comes before an index of its name.
func group(paths []string) map[string][]string {
	singles, indexes, shards, indexed := map[string][]string{}, map[string][]string{}, map[string][]string{}, map[string]bool{}
	for _, p := range paths {
		if m := indexPattern.FindStringSubmatch(p); m != nil {
			indexes[m[1]+m[2]], indexed[path.Dir(p)] = []string{p}, true
		} else if m := shardPattern.FindStringSubmatch(p); m != nil {
			shards[m[1]+m[4]] = append(shards[m[1]+m[4]], p)
		} else {
			singles[strings.TrimSuffix(p, FileSuffix)] = []string{p}
		}
	}
	// An index may call its shards anything.
	maps.DeleteFunc(shards, func(_ string, files []string) bool { return indexed[path.Dir(files[0])] })
	maps.Copy(shards, indexes)
	maps.Copy(shards, singles)
	return shards
}

// whole fails if files are numbered shards, and not exactly one set of them.
func whole(files []string) ([]string, error) {
	for _, file := range files {
		if m := shardPattern.FindStringSubmatch(file); m != nil {
			if count, _ := strconv.Atoi(m[3]); count != len(files) {
				return nil, fmt.Errorf("%q is one of %s shards, but there are %d such files and no index", file, strings.TrimLeft(m[3], "0"), len(files))
			}
		}
	}
	return files, nil
}
